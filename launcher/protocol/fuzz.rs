//! No stream of bytes makes the decoder panic, hang or take much memory.

use std::time::Duration;

use rcx_fuzz::fuzz;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::frame::{Decoder, encode};
use super::{
    IoReport, Motion, OutputStream, Prepare, Ready, RunReport, RunRequest, SetupReply,
    SetupRequest, Stack, StackReport, ToAgent, ToHead,
};

fn fuzz_frames<T: Serialize + DeserializeOwned>(messages: &[T]) {
    let frame = |message| {
        let mut bytes = Vec::new();
        encode(message, &mut bytes);
        bytes
    };
    fuzz(4000, &messages.iter().map(frame).collect::<Vec<_>>(), |bytes| {
        // Also try it with a correct length, so that mutated bodies reach the deserialiser.
        let body = bytes.get(4..).unwrap_or_default();
        decodes::<T>(bytes) | decodes::<T>(&[&(body.len() as u32).to_le_bytes(), body].concat())
    });
}

fn decodes<T: DeserializeOwned>(bytes: &[u8]) -> bool {
    let (mut decoder, mut found) = (Decoder::default(), false);
    for piece in bytes.chunks(1000) {
        decoder.space()[..piece.len()].copy_from_slice(piece);
        decoder.filled(piece.len());
        while let Some(message) = decoder.message::<T>().transpose() {
            if message.is_err() {
                return false;
            }
            found = true;
        }
    }
    found
}

#[test]
fn frames_for_an_agent() {
    fuzz_frames::<ToAgent>(&[
        SetupRequest::Prepare(Prepare {
            environment: vec![("A".into(), "1".into())],
            ..Prepare::default()
        })
        .into(),
        SetupRequest::File { path: "train".into(), bytes: vec![1; 50] }.into(),
        RunRequest::Stop { grace: Duration::from_secs(30), spared: vec![1, 2] }.into(),
    ]);
}

#[test]
fn frames_for_the_head() {
    let described = concat!(env!("CARGO_MANIFEST_DIR"), "/configs/topologies/bridged-4.xml");
    let topology = rcx_runtime::topology::from_file(described.as_ref()).unwrap();
    fuzz_frames::<ToHead>(&[
        SetupReply::Ready(Box::new(Ready {
            own_code: Vec::new(),
            topology,
            wdir_fault: None,
            wdir_id: None,
            programs: Vec::new(),
            code: Vec::new(),
        }))
        .into(),
        IoReport::Output { rank: 3, stream: OutputStream::Stdout, bytes: b"loss 0.5\n".into() }
            .into(),
        RunReport::Stacks(Box::new(StackReport {
            stacks: vec![(Stack::unreadable("gone"), vec![(1, Motion::Still)])],
            ..StackReport::default()
        }))
        .into(),
    ]);
}
