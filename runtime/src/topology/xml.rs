//! Parses the topology XML of NCCL and RCCL into a [`Description`]. Only `numaid` and `busid` are
//! required.

use std::collections::HashMap;

use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};

use super::description::{DescribedDevice, DescribedNode, Description};
use super::{BusId, Gpu, GpuLink, Interface, NVSWITCH_CLASS, Nic, Vendor, cpu_list};

const MAX_DEVICES: usize = 4096;
const NETWORK_CLASSES: u32 = 0x02;
const CPU_CLASS: u32 = 0x06_8001;

/// Parses a file. An error starts with its line number.
pub(super) fn parse(text: &str) -> Result<Description, String> {
    let mut reader = Reader::from_str(text);
    reader.config_mut().expand_empty_elements = true;
    let mut parser: Parser = Parser::default();
    loop {
        let outcome: Result<(), String> = match reader.read_event() {
            Ok(Event::Start(tag)) => Element::read(&tag).and_then(|element| parser.open(&element)),
            Ok(Event::End(_)) if parser.open.len() == 1 => return Ok(parser.description),
            Ok(Event::End(_)) => {
                parser.open.pop();
                Ok(())
            }
            Ok(Event::Eof) if parser.open.is_empty() => Err("there is no <system> element".into()),
            Ok(Event::Eof) => Err("the file ends before </system>".into()),
            Ok(_) => Ok(()),
            Err(error) => Err(error.to_string()),
        };
        if let Err(problem) = outcome {
            let before = text.bytes().take(reader.buffer_position() as usize);
            let line: usize = 1 + before.filter(|&byte| byte == b'\n').count();
            return Err(format!("line {line}: {problem}"));
        }
    }
}

/// The values that the current element inherits from those around it.
#[derive(Clone, Copy, Default)]
struct Scope {
    numa_node: Option<u32>,
    device: Option<usize>,
}

#[derive(Default)]
struct Parser {
    description: Description,
    open: Vec<Scope>,
    /// RCCL's files are version 2, NCCL's version 1.
    written_for_rccl: bool,
}

impl Parser {
    fn open(&mut self, element: &Element) -> Result<(), String> {
        let mut scope: Scope = self.open.last().copied().unwrap_or_default();
        match element.name.as_str() {
            "system" => self.written_for_rccl = element.text("version") == Some("2"),
            other if self.open.is_empty() => {
                return Err(format!("the root element is <{other}>, not <system>"));
            }
            "cpu" => scope.numa_node = self.add_node(element)?,
            "pci" => scope.device = Some(self.add_device(element, scope)?),
            "gpu" => describe_gpu(self.device(element, scope)?, element)?,
            "xgmi" | "nvlink" => add_link(self.device(element, scope)?, element)?,
            "net" => self.add_net(element, scope)?,
            _ => {}
        }
        self.open.push(scope);
        Ok(())
    }

    fn add_node(&mut self, element: &Element) -> Result<Option<u32>, String> {
        element.required("numaid")?;
        let number: Option<u32> = element.number("numaid")?;
        let mask: &str = element.text("affinity").unwrap_or("");
        let cpus: Vec<u32> = cpu_list::parse_mask(mask).ok_or_else(|| {
            element.invalid("affinity", "a mask of up to 8192 CPUs, such as 0000ffff,ffffffff")
        })?;
        self.description.add_node(DescribedNode { number: number.unwrap_or(0), cpus });
        Ok(number)
    }

    fn add_device(&mut self, element: &Element, scope: Scope) -> Result<usize, String> {
        let devices: &mut Vec<DescribedDevice> = &mut self.description.devices;
        if devices.len() == MAX_DEVICES {
            return Err(format!("there are more than {MAX_DEVICES} <pci> elements"));
        }
        let bus_id: BusId = BusId::parse(element.required("busid")?)
            .ok_or_else(|| element.invalid("busid", "a PCI address such as 0000:3b:00.0"))?;
        let vendor: Option<Vendor> = match element.number("vendor")? {
            None if self.written_for_rccl => Some(Vendor::Amd),
            None => Some(Vendor::Nvidia),
            Some(id) => Vendor::from_pci_id(id),
        };
        let class: Option<u32> = element.number("class")?;
        if class.is_some_and(|it| it >> 16 == NETWORK_CLASSES) {
            self.description.nics.push(nic(bus_id.to_string(), bus_id, None));
        }
        let switches = scope.device.map(|index| &devices[index]).map(|parent| {
            [parent.switches.map_or(parent.gpu.bus_id, |it| it[0]), parent.gpu.bus_id]
        });
        devices.push(DescribedDevice {
            switches,
            is_gpu: class.map(|class| vendor.is_some() && super::is_gpu_class(class)),
            index: None,
            to_switches: Vec::new(),
            gpu: Gpu {
                numa_node: scope.numa_node,
                ..Gpu::at(vendor.unwrap_or(Vendor::Nvidia), bus_id)
            },
        });
        Ok(devices.len() - 1)
    }

    fn add_net(&mut self, element: &Element, scope: Scope) -> Result<(), String> {
        let Description { interfaces, nics, devices, .. } = &mut self.description;
        let name: String = element.required("name")?.to_owned();
        let megabits_per_second: Option<u32> = element.number("speed")?.filter(|&speed| speed > 0);
        if let Some(bus_id) = scope.device.map(|index| devices[index].gpu.bus_id) {
            if nics.len() >= MAX_DEVICES {
                return Err(format!("there are more than {MAX_DEVICES} adapters"));
            }
            // The `<pci>` around it has been listed under its address.
            nics.pop_if(|it| it.name == bus_id.to_string());
            nics.push(nic(name.clone(), bus_id, megabits_per_second));
        }
        let (addresses, numa_node) = (Vec::new(), scope.numa_node);
        interfaces.push(Interface { name, addresses, megabits_per_second, numa_node });
        Ok(())
    }

    fn device(&mut self, element: &Element, scope: Scope) -> Result<&mut DescribedDevice, String> {
        let index = scope.device.ok_or_else(|| format!("<{}> is outside <pci>", element.name))?;
        Ok(&mut self.description.devices[index])
    }
}

fn nic(name: String, bus_id: BusId, megabits_per_second: Option<u32>) -> Nic {
    Nic { name, bus_id: Some(bus_id), is_up: true, megabits_per_second, distances: Vec::new() }
}

fn describe_gpu(device: &mut DescribedDevice, element: &Element) -> Result<(), String> {
    device.is_gpu = Some(true);
    device.index = element.number("dev")?;
    if let Some(gcn) = element.text("gcn") {
        device.gpu.vendor = Vendor::Amd;
        device.gpu.architecture = Some(match gcn {
            "910" => "gfx90a".to_owned(),
            _ => format!("gfx{}", gcn.trim_start_matches("gfx")),
        });
    } else if device.gpu.vendor == Vendor::Nvidia {
        device.gpu.architecture = element.number("sm")?.map(|sm| format!("sm_{sm}"));
    }
    Ok(())
}

fn add_link(device: &mut DescribedDevice, element: &Element) -> Result<(), String> {
    let count: u32 = element.number("count")?.unwrap_or(1);
    // NCCL writes an invalid address for a far end that it cannot see.
    let target: Option<BusId> = BusId::parse(element.required("target")?);
    match (element.number("tclass")?, target) {
        (Some(NVSWITCH_CLASS), _) => device.to_switches.push((target, count)),
        (Some(CPU_CLASS), _) | (_, None) => {}
        (_, Some(peer)) => device.gpu.add_link(GpuLink { peer, count }),
    }
    Ok(())
}

struct Element {
    name: String,
    attributes: HashMap<Vec<u8>, String>,
}

impl Element {
    fn read(tag: &BytesStart<'_>) -> Result<Self, String> {
        let mut attributes: HashMap<Vec<u8>, String> = HashMap::new();
        // quick-xml's check for repeated attributes takes quadratic time.
        for attribute in tag.attributes().with_checks(false) {
            let attribute = attribute.map_err(|error| error.to_string())?;
            let value: String = String::from_utf8_lossy(&attribute.value).trim().to_owned();
            attributes.insert(attribute.key.as_ref().to_vec(), value);
        }
        Ok(Self { name: String::from_utf8_lossy(tag.name().as_ref()).into_owned(), attributes })
    }

    /// Returns an attribute unless it is empty, which is how generated files say unknown.
    fn text(&self, key: &str) -> Option<&str> {
        self.attributes.get(key.as_bytes()).map(String::as_str).filter(|text| !text.is_empty())
    }

    fn required(&self, key: &str) -> Result<&str, String> {
        self.text(key).ok_or_else(|| format!("<{}> needs the attribute {key}", self.name))
    }

    /// Parses a decimal or `0x` hexadecimal attribute, in which `-1` means unknown.
    fn number(&self, key: &str) -> Result<Option<u32>, String> {
        let Some(text) = self.text(key).filter(|&text| text != "-1") else { return Ok(None) };
        let (digits, radix) = text.strip_prefix("0x").map_or((text, 10), |digits| (digits, 16));
        u32::from_str_radix(digits, radix).map(Some).map_err(|_| self.invalid(key, "a number"))
    }

    fn invalid(&self, key: &str, expected: &str) -> String {
        let value: &str = self.text(key).unwrap_or("");
        format!("{key} of <{}> must be {expected}, not \"{value:.80}\"", self.name)
    }
}
