use rcx_algorithms::{
    Collective, Draft, Error, FileAlgorithm, Generated, Generator, NodeMap, Preferences, Protocol,
    Request,
};

/// Writes a file from shorthand. Each rank is thread blocks separated by `|`; each of those is
/// `SEND RECV [CHAN]:` and steps separated by `,`; a step is `TYPE SRC DST [xCOUNT] [@TB.STEP]`.
pub fn xml(header: &str, ranks: &[&str]) -> String {
    let mut text = format!("<algo ngpus=\"{}\" {}>\n", ranks.len(), header.replace('\'', "\""));
    for (rank, sequences) in ranks.iter().enumerate() {
        text += &format!("<gpu id=\"{rank}\" i_chunks=\"0\" o_chunks=\"0\" s_chunks=\"4\">\n");
        for (id, sequence) in
            sequences.split('|').filter(|sequence| !sequence.is_empty()).enumerate()
        {
            let (ports, steps) = sequence.split_once(':').unwrap();
            let ports: Vec<_> = ports.split_whitespace().chain(["0"]).collect();
            let (send, recv, chan) = (ports[0], ports[1], ports[2]);
            text += &format!("<tb id=\"{id}\" send=\"{send}\" recv=\"{recv}\" chan=\"{chan}\">\n");
            text.extend(steps.split(',').enumerate().map(|(index, it)| step(index, it)));
            text += "</tb>\n";
        }
        text += "</gpu>\n";
    }
    text + "</algo>\n"
}

fn step(index: usize, shorthand: &str) -> String {
    let words: Vec<_> = shorthand.split_whitespace().collect();
    let [source, target] =
        [words[1], words[2]].map(|it| if it == "-" { ("i", "-1") } else { it.split_at(1) });
    let option = |mark: char| words[3..].iter().find_map(|word| word.strip_prefix(mark));
    let (sequence, step) = option('@').unwrap_or("-1.-1").split_once('.').unwrap();
    format!(
        "<step s=\"{index}\" type=\"{}\" srcbuf=\"{}\" srcoff=\"{}\" dstbuf=\"{}\" dstoff=\"{}\" \
         cnt=\"{}\" depid=\"{sequence}\" deps=\"{step}\" hasdep=\"1\"/>\n",
        words[0],
        source.0,
        source.1,
        target.0,
        target.1,
        option('x').unwrap_or("1"),
    )
}

pub const ALLREDUCE: &str = "coll='allreduce' nchunksperloop='1' inplace='0'";

/// Returns a correct allreduce of two ranks, with more attributes.
pub fn swap(attributes: &str) -> String {
    xml(&format!("{ALLREDUCE} {attributes}"), &["1 1: s i0 -, rrc i0 o0", "0 0: s i0 -, rrc i0 o0"])
}

pub fn load(text: impl Into<Vec<u8>>) -> Result<FileAlgorithm, Error> {
    FileAlgorithm::from_bytes("dir/my.xml", text.into())
}

pub fn generated(generator: Generator, collective: Collective, ranks: u32, root: u32) -> Draft {
    let generated = Generated { generator, collective, root, protocol: Protocol::Simple };
    Draft::new(&generated, &NodeMap::uniform(1, ranks))
}

pub fn floats(collective: Collective, count: usize) -> Request {
    Request { collective, count, element_size: 4, is_float: true, root: 0 }
}

/// Parses settings such as `A=1 B=2`.
pub fn preferences(settings: &str) -> (Preferences, Vec<String>) {
    Preferences::from_variables(|name| {
        assert!(Preferences::VARIABLES.contains(&name));
        let mut pairs = settings.split(' ').filter_map(|setting| setting.split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
    })
}
