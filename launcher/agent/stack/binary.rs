//! The executables and libraries that a process has loaded: their call frame information, their
//! symbols and their source lines.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::fs::{self, File};
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use gimli::{
    BaseAddresses, EhFrame, EhFrameHdr, NativeEndian, UnwindContext, UnwindSection, UnwindTableRow,
};
use memmap2::Mmap;
use nix::unistd::Pid;
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolKind};
use proc_maps::MapRange;

use super::registers;
use crate::protocol::Frame;

const LONGEST_NAME: usize = 100;

/// By path and inode. `None` for one that cannot be read.
#[derive(Default)]
pub struct Binaries(HashMap<(PathBuf, usize), Option<Rc<Binary>>>);

pub struct Binary {
    /// As the process's memory map has it.
    pub path: PathBuf,
    /// The path by which the agent can open it.
    source: PathBuf,
    bytes: Box<dyn Deref<Target = [u8]>>,
    /// Each segment's bytes in the file, and its address.
    segments: Vec<(Range<u64>, u64)>,
    /// The same for `.eh_frame_hdr` and `.eh_frame`.
    unwind_sections: Option<[(Range<usize>, u64); 2]>,
    lines: OnceCell<Option<addr2line::Loader>>,
    /// What has been looked up. A search of all symbols for each of a few addresses is quicker than
    /// sorting the hundreds of thousands that PyTorch has.
    frames: RefCell<HashMap<u64, Vec<Frame>>>,
    variables: RefCell<HashMap<&'static str, Option<u64>>>,
}

impl Binaries {
    /// The binary whose code is at this address of the process, and the address within it.
    pub fn locate(&mut self, pid: Pid, maps: &[MapRange], at: u64) -> Option<(Rc<Binary>, u64)> {
        let covers = |it: &&MapRange| (it.start()..it.start() + it.size()).contains(&(at as usize));
        let map = maps.iter().find(covers).filter(|it| it.is_exec())?;
        let entry = self.0.entry((map.filename()?.into(), map.inode));
        let binary = entry.or_insert_with(|| Binary::open(pid, map).map(Rc::new)).clone()?;
        let offset = at - map.start() as u64 + map.offset as u64;
        let (bytes, start) = binary.segments.iter().find(|it| it.0.contains(&offset))?;
        let address = start + offset - bytes.start;
        Some((binary, address))
    }

    /// Where the process has a variable that `file` exports.
    pub fn address_of(
        &mut self,
        pid: Pid,
        maps: &[MapRange],
        file: &Path,
        name: &'static str,
    ) -> Option<u64> {
        let code = maps.iter().find(|it| it.is_exec() && it.filename() == Some(file))?;
        let middle = (code.start() + code.size() / 2) as u64;
        let (binary, address) = self.locate(pid, maps, middle)?;
        let search = || {
            let elf = binary.elf()?;
            let symbol = elf.dynamic_symbols().find(|it| it.name() == Ok(name))?;
            symbol.is_definition().then(|| symbol.address())
        };
        let variable = *binary.variables.borrow_mut().entry(name).or_insert_with(search);
        Some(variable? + middle - address)
    }
}

impl Binary {
    fn open(pid: Pid, map: &MapRange) -> Option<Self> {
        let path = map.filename()?.to_owned();
        // These links also work in a container, and the first after the program has been rebuilt.
        let program = PathBuf::from(format!("/proc/{pid}/exe"));
        let source = match fs::read_link(&program).is_ok_and(|it| it == path) {
            true => program,
            false => format!("/proc/{pid}/root{}", path.display()).into(),
        };
        let bytes: Box<dyn Deref<Target = [u8]>> = if path == Path::new("[vdso]") {
            Box::new(registers::copy(pid, map.start(), map.size()).ok()?)
        } else {
            // Opening a device could have effects.
            fs::metadata(&source).ok().filter(fs::Metadata::is_file)?;
            // SAFETY: a rank is executing this file, so it cannot be written to in place without
            // breaking that rank too. The mapping lasts for one round of reading.
            Box::new(unsafe { Mmap::map(&File::open(&source).ok()?) }.ok()?)
        };
        let elf = ElfFile64::<object::NativeEndian>::parse(&**bytes).ok()?;
        let segments = elf.segments().map(|segment| {
            let (start, size) = segment.file_range();
            (start..start + size, segment.address())
        });
        let section = |name| {
            let section = elf.section_by_name(name)?;
            let (start, size) = section.file_range()?;
            Some((start as usize..(start + size) as usize, section.address()))
        };
        let unwind_sections = section(".eh_frame_hdr").zip(section(".eh_frame")).map(Into::into);
        let segments = segments.collect();
        let (lines, frames, variables) = Default::default();
        Some(Self { path, source, bytes, segments, unwind_sections, lines, frames, variables })
    }

    fn elf(&self) -> Option<ElfFile64<'_, object::NativeEndian>> {
        ElfFile64::parse(&**self.bytes).ok()
    }

    /// How to find the caller's registers at this address.
    pub fn unwind_row<'a>(
        &self,
        address: u64,
        context: &'a mut UnwindContext<usize>,
    ) -> Option<&'a UnwindTableRow<usize>> {
        let [(index, index_at), (entries, entries_at)] = self.unwind_sections.clone()?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(index_at).set_eh_frame(entries_at);
        let index = EhFrameHdr::new(self.bytes.get(index)?, NativeEndian).parse(&bases, 8).ok()?;
        let mut entries = EhFrame::new(self.bytes.get(entries)?, NativeEndian);
        if cfg!(target_arch = "aarch64") {
            entries.set_vendor(gimli::Vendor::AArch64);
        }
        let common = EhFrame::cie_from_offset;
        index.table()?.unwind_info_for_address(&entries, &bases, context, address, common).ok()
    }

    /// Only the program's own source lines are looked up: a library's can take gigabytes.
    pub fn frames(&self, address: u64, in_program: bool) -> Vec<Frame> {
        let by_symbol = || {
            let file = self.path.display().to_string();
            vec![Frame { file, line: None, function: self.function(address), in_program }]
        };
        let look_up = || in_program.then(|| self.source_frames(address)).flatten();
        let mut known = self.frames.borrow_mut();
        known.entry(address).or_insert_with(|| look_up().unwrap_or_else(by_symbol)).clone()
    }

    fn source_frames(&self, address: u64) -> Option<Vec<Frame>> {
        let lines = self.lines.get_or_init(|| addr2line::Loader::new(&self.source).ok());
        let (mut found, mut frames) = (lines.as_ref()?.find_frames(address).ok()?, Vec::new());
        while let Some(addr2line::Frame { function, location, .. }) = found.next().ok()? {
            let (file, line) = location.and_then(|it| Some((it.file?, it.line)))?;
            let function = shortened(&function?.demangle().ok()?);
            // The standard libraries' inline functions are compiled into the program.
            let in_program = !file.starts_with("/usr/") && !file.starts_with("/rustc/");
            frames.push(Frame { file: file.into(), line, function, in_program });
        }
        (!frames.is_empty()).then_some(frames)
    }

    fn function(&self, address: u64) -> String {
        let search = || {
            let elf = self.elf()?;
            let covering = elf.dynamic_symbols().chain(elf.symbols()).filter(|it| {
                (it.address()..it.address() + it.size()).contains(&address)
                    && it.kind() == SymbolKind::Text
            });
            // Of several names for one function, the shortest is the public one.
            let name = covering.filter_map(|it| it.name().ok()).min_by_key(|name| name.len())?;
            Some(shortened(&addr2line::demangle_auto(name.into(), None)))
        };
        search().unwrap_or_else(|| format!("{address:#x}"))
    }
}

/// A function's name without its parameters' types.
fn shortened(name: &str) -> String {
    let name = name.replace("(anonymous namespace)::", "");
    let bare = name.split('(').next().unwrap_or_default();
    console::truncate_str(bare, LONGEST_NAME, "...").into_owned()
}
