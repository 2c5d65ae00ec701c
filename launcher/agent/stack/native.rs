//! Unwinds a main thread's native stack, by the call frame information in its binaries.

use std::io;
use std::rc::Rc;

use gimli::{CfaRule, Register, RegisterRule, UnwindContext};
use nix::unistd::Pid;
use proc_maps::MapRange;

use super::binary::{Binaries, Binary};
use super::caution::Caution;
use super::registers::{self, Blocked, Registers, Snapshot, cpu};
use crate::protocol::Frame;

const MOST_CALLS: usize = 200;
/// A running thread may be caught in a stub that cannot be unwound, and is then copied again.
const TRIES: usize = 4;
/// Above these bits of a return address, Arm processors keep a signature.
const ADDRESS_MASK: u64 = (1 << 48) - 1;

pub struct Sample {
    /// From the innermost outward.
    pub calls: Vec<Call>,
    /// The unwinding reached the thread's first function.
    is_whole: bool,
    snapshot: Snapshot,
}

/// A function that has been called and has not returned.
pub struct Call {
    pub binary: Rc<Binary>,
    /// An address in its current instruction, as the binary numbers it.
    address: u64,
    is_innermost: bool,
    registers: Registers,
}

impl Call {
    /// One frame, and one more for each function that was inlined there.
    pub fn frames(&self, in_program: bool) -> Vec<Frame> {
        self.binary.frames(self.address, in_program)
    }
}

impl Sample {
    /// Where the call is, and its and its callers' variables. The innermost call's instruction is
    /// left out, since a loop that spins on a flag has several.
    pub fn state_of<'a>(&'a self, call: &'a Call) -> (Option<u64>, &'a Registers, &'a [u8]) {
        let stack = self.snapshot.above(call.registers[cpu::STACK_POINTER].unwrap_or(0));
        ((!call.is_innermost).then_some(call.address), &call.registers, stack)
    }
}

/// A blocked thread is stopped only if that is harmless, and its registers are wanted or needed.
pub fn sample(
    pid: Pid,
    maps: &[MapRange],
    binaries: &mut Binaries,
    wants_registers: bool,
    caution: &mut Caution,
) -> io::Result<Sample> {
    Blocked::check_access(pid)?;
    let mut unwind = |snapshot| unwind(snapshot, pid, maps, binaries);
    let mut tries = 1..TRIES;
    loop {
        if let Some(blocked) = caution.wait_for_chance(pid) {
            let sample = unwind(blocked.snapshot(pid, maps)?);
            if (wants_registers || !sample.is_whole) && blocked.may_stop(pid) {
                return Ok(registers::stopped_snapshot(pid, maps, caution).map_or(sample, unwind));
            }
            return Ok(sample);
        }
        let sample = unwind(registers::stopped_snapshot(pid, maps, caution)?);
        if sample.is_whole || tries.next().is_none() {
            return Ok(sample);
        }
    }
}

fn unwind(snapshot: Snapshot, pid: Pid, maps: &[MapRange], binaries: &mut Binaries) -> Sample {
    let (mut calls, mut context) = (Vec::new(), UnwindContext::new());
    let (mut place, mut registers) = (snapshot.program_counter, snapshot.registers);
    let is_whole = loop {
        let Some((binary, address)) = binaries.locate(pid, maps, place) else { break false };
        let is_innermost = calls.is_empty();
        calls.push(Call { binary: Rc::clone(&binary), address, is_innermost, registers });
        let Some(row) = binary.unwind_row(address, &mut context) else { break false };
        let rule = |number: usize| row.register(Register(number as u16));
        if rule(cpu::RETURN_ADDRESS) == Some(RegisterRule::Undefined) {
            break true;
        }
        let value = |register: Register| *registers.get(usize::from(register.0))?;
        let &CfaRule::RegisterAndOffset { register, offset } = row.cfa() else { break false };
        let Some(frame) = value(register).map(|it| it.wrapping_add_signed(offset)) else {
            break false;
        };
        let restore = |number: usize| match rule(number) {
            None | Some(RegisterRule::SameValue) => registers[number],
            Some(RegisterRule::Offset(offset)) => snapshot.word(frame.wrapping_add_signed(offset)),
            Some(RegisterRule::Register(other)) => value(other),
            Some(_) => None,
        };
        let mut caller = Registers::default();
        cpu::PRESERVED.iter().for_each(|&number| caller[number] = restore(number));
        caller[cpu::STACK_POINTER] = Some(frame);
        match restore(cpu::RETURN_ADDRESS).filter(|_| calls.len() < MOST_CALLS) {
            // The address of the call itself, since the next instruction may be on another line.
            Some(next) => (place, registers) = ((next & ADDRESS_MASK).saturating_sub(1), caller),
            None => break false,
        }
    };
    Sample { calls, is_whole, snapshot }
}
