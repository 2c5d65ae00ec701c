//! Every path that this CPU has, against a scalar oracle. The binary needs no other file, so it can
//! be copied to a machine with other instructions.

mod oracle;

use std::io::Write;

use rcx_kernels::DataType::{self, *};
use rcx_kernels::Operator::{self, *};
use rcx_kernels::cpu::{Averager, InstructionSet, Reducer, divide_using, element, scale};

const OPERATORS: [Operator; 4] = [Sum, Prod, Max, Min];
const GUARD: u8 = 0xa5;
const GUARD_BYTES: usize = 128;

/// Elements at a chosen distance from a 64-byte boundary, between guard bytes.
struct Buffer {
    bytes: Vec<u8>,
    span: std::ops::Range<usize>,
    size: usize,
}

impl Buffer {
    fn new(data_type: DataType, elements: &[u64], offset: usize) -> Self {
        let size = data_type.size();
        let mut bytes = vec![GUARD; elements.len() * size + 3 * GUARD_BYTES];
        let start = GUARD_BYTES + bytes.as_ptr().align_offset(64) + offset;
        for (slot, bits) in bytes[start..].chunks_mut(size).zip(elements) {
            slot.copy_from_slice(&bits.to_le_bytes()[..size]);
        }
        Self { bytes, span: start..start + elements.len() * size, size }
    }

    fn pointer(&mut self) -> *mut u8 {
        self.bytes.as_mut_ptr().wrapping_add(self.span.start)
    }

    fn elements(&self) -> Vec<u64> {
        let mut guards = self.bytes[..self.span.start].iter().chain(&self.bytes[self.span.end..]);
        assert!(guards.all(|&byte| byte == GUARD), "a byte outside the buffer was written");
        let bits = |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        self.bytes[self.span.clone()].chunks(self.size).map(bits).collect()
    }
}

/// Random bits, with the values where formats have their corners mixed in.
fn samples(data_type: DataType, count: usize, random: &mut fastrand::Rng) -> Vec<u64> {
    let sign = 1 << (8 * data_type.size() - 1);
    let mut sample = || match random.u8(..6) {
        0 => [0, 1, sign - 1, sign - 2][random.usize(..4)] | random.u64(..) & sign,
        1 if !data_type.is_integer() => {
            oracle::encode(data_type, f64::INFINITY) | random.u64(..) & sign
        }
        2 | 3 if !data_type.is_integer() => oracle::encode(data_type, random.f64() * 8.0 - 4.0),
        _ => oracle::truncate(data_type, random.u64(..).into()),
    };
    (0..count).map(|_| sample()).collect()
}

/// Reduces on every path, into a buffer of its own or into input number `over`.
fn check(data_type: DataType, operator: Operator, inputs: &[Vec<u64>], over: Option<usize>) {
    let count = inputs[0].len();
    let column = |index: usize| inputs.iter().map(|input| input[index]).collect::<Vec<_>>();
    let expected: Vec<u64> =
        (0..count).map(|index| oracle::fold(data_type, operator, &column(index))).collect();
    let mut random = fastrand::Rng::with_seed(count as u64);
    for set in InstructionSet::ALL {
        let Some(reducer) = Reducer::using(set, data_type, operator) else { continue };
        let mut place = |elements: &Vec<u64>| Buffer::new(data_type, elements, random.usize(..64));
        let mut buffers: Vec<Buffer> = inputs.iter().map(&mut place).collect();
        buffers.push(place(&vec![0x55; count]));
        let pointers: Vec<*const u8> = buffers.iter_mut().map(|it| it.pointer() as _).collect();
        let out = over.unwrap_or(inputs.len());
        // SAFETY: separate buffers of `count` elements.
        unsafe { reducer.reduce(pointers[out].cast_mut(), &pointers[..inputs.len()], count) };
        for (index, actual) in buffers[out].elements().into_iter().enumerate() {
            assert!(
                actual == expected[index],
                "{set} {data_type} {operator:?} of {:x?} at {index} of {count}: {actual:x}, not {:x}",
                column(index),
                expected[index]
            );
        }
        for (number, input) in inputs.iter().enumerate().filter(|(number, _)| *number != out) {
            assert!(buffers[number].elements() == *input, "input {number} was changed");
        }
    }
}

#[test]
fn the_best_instruction_set_is_the_one_that_the_kernel_reports() {
    let cpu = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let has = |flag| cpu.split_whitespace().any(|word| word == flag);
    let expected = match (has("avx512bw"), has("avx2")) {
        (true, _) if has("avx512_bf16") => InstructionSet::Avx512Bf16,
        (true, _) => InstructionSet::Avx512,
        (_, true) => InstructionSet::Avx2,
        _ => InstructionSet::Portable,
    };
    assert_eq!(InstructionSet::best(), expected);
    for set in InstructionSet::ALL.into_iter().filter(|set| !set.is_available()) {
        writeln!(std::io::stderr(), "not run: the {set} reductions, which this CPU lacks").unwrap();
    }
}

#[test]
fn every_pair_of_8_bit_values_combines_by_the_rules() {
    let pairs =
        [(0..1 << 16).map(|it| it >> 8).collect(), (0..1 << 16).map(|it| it & 255).collect()];
    for data_type in DataType::ALL.into_iter().filter(|it| it.size() == 1) {
        for operator in OPERATORS {
            check(data_type, operator, &pairs, None);
        }
    }
}

#[test]
fn every_16_bit_value_combines_by_the_rules() {
    let mut random = fastrand::Rng::with_seed(1);
    for data_type in [F16, BF16] {
        for operator in OPERATORS {
            let inputs = [(0..1 << 16).collect(), samples(data_type, 1 << 16, &mut random)];
            check(data_type, operator, &inputs, None);
        }
    }
}

/// A CPU may round a whole vector in one way if it has only ordinary numbers, and in another if not.
#[test]
fn bf16_has_the_same_bits_among_ordinary_numbers_and_beside_one_that_is_not() {
    let mut random = fastrand::Rng::with_seed(5);
    let all: Vec<u64> = (0..1 << 16).collect();
    // Numbers within a few binades of each other, whose sums have every kind of tie.
    let near: Vec<u64> = all.iter().map(|it| it ^ random.u64(..1 << 10)).collect();
    let opposite: Vec<u64> = near.iter().map(|it| it ^ 0x8000).collect();
    // Two subnormals, a subnormal sum and product of normals, NaNs, and an overflow in the rounding.
    let corners = [
        [0x0001, 0x0002],
        [0x0081, 0x8080],
        [0x0080, 0x3f00],
        [0x7f81, 0x3f80],
        [0xffc5, 0xffc5],
        [0x7f80, 0xff80],
        [0x7f7f, 0x7b00],
    ];
    let alone = [0, 1].map(|input| {
        let in_each_lane = corners.iter().flat_map(|corner| {
            (0..32 * 32).map(move |at| if at / 32 == at % 32 { corner[input] } else { 0x3fc1 })
        });
        in_each_lane.collect::<Vec<u64>>()
    });
    for operator in OPERATORS {
        check(BF16, operator, &[all.clone(), near.clone()], None);
        check(BF16, operator, &[all.clone(), opposite.clone()], None);
        check(BF16, operator, &alone, None);
    }
    for inputs in [[all.clone(), near], [all, opposite], alone] {
        let averages = InstructionSet::ALL.into_iter().filter_map(|set| {
            let [mut first, mut second] = inputs.each_ref().map(|it| Buffer::new(BF16, it, 0));
            let (out, count) = (first.pointer(), inputs[0].len());
            let averager = Averager::using(set, BF16, 2)?;
            // SAFETY: separate buffers of `count` elements, and the output is the first.
            unsafe { averager.average(out, &[out, second.pointer()], [1; 2], count) };
            Some(first.elements())
        });
        assert!(averages.collect::<Vec<_>>().is_sorted_by(|a, b| a == b));
    }
}

#[test]
fn any_count_alignment_and_number_of_inputs_gives_the_same_bits_in_place_or_not() {
    let mut random = fastrand::Rng::with_seed(2);
    for data_type in DataType::ALL {
        for operator in OPERATORS {
            for count in (0..70).chain([127, 128, 129, 2051]) {
                let inputs: Vec<_> = (0..random.usize(2..10))
                    .map(|_| samples(data_type, count, &mut random))
                    .collect();
                let over = random.bool().then(|| random.usize(..inputs.len()));
                check(data_type, operator, &inputs, over);
            }
        }
    }
}

/// What the best path makes of these values, the same in a vector and in the tail after it.
fn reduced(data_type: DataType, operator: Operator, values: &[f64]) -> f64 {
    let inputs: Vec<_> = values.iter().map(|&it| vec![oracle::encode(data_type, it); 65]).collect();
    let mut buffers: Vec<_> = inputs.iter().map(|it| Buffer::new(data_type, it, 0)).collect();
    let pointers: Vec<*const u8> = buffers.iter_mut().map(|it| it.pointer() as _).collect();
    // SAFETY: separate buffers of 65 elements.
    unsafe { Reducer::new(data_type, operator).reduce(pointers[0].cast_mut(), &pointers, 65) };
    let results = buffers[0].elements();
    assert_eq!(results, [results[0]; 65]);
    oracle::decode(data_type, results[0])
}

#[test]
fn narrow_floats_round_once() {
    assert_eq!(reduced(BF16, Sum, &[256.0, 1.0, 1.0]), 258.0);
    assert_eq!(reduced(F16, Sum, &[2048.0, 1.0, 1.0]), 2050.0);
    assert_eq!(reduced(F8E4M3, Sum, &[448.0, 448.0, -448.0]), 448.0);
}

#[test]
fn only_8_bit_floats_saturate() {
    for (data_type, largest) in
        [(F8E4M3, 448.0), (F8E5M2, 57344.0), (F8E4M3Fnuz, 240.0), (F8E5M2Fnuz, 57344.0)]
    {
        assert_eq!(reduced(data_type, Prod, &[largest, -2.0]), -largest);
    }
    assert_eq!(reduced(F16, Sum, &[65504.0, 65504.0]), f64::INFINITY);
}

#[test]
fn min_and_max_prefer_numbers_and_order_the_zeros() {
    for data_type in [F16, BF16, F32, F64, F8E4M3, F8E5M2] {
        for operator in [Min, Max] {
            assert_eq!(reduced(data_type, operator, &[f64::NAN, 2.0, f64::NAN]), 2.0);
            for zeros in [[0.0, -0.0], [-0.0, 0.0]] {
                let zero = reduced(data_type, operator, &zeros);
                assert_eq!(zero.is_sign_negative(), operator == Min);
            }
        }
    }
}

#[test]
fn scaling_is_a_product_with_one_element() {
    let mut random = fastrand::Rng::with_seed(3);
    for data_type in DataType::ALL {
        for count in [0, 1, 7, 256, 2048, 5001] {
            let elements = samples(data_type, count, &mut random);
            let factor = oracle::truncate(data_type, random.u64(..).into());
            let expected: Vec<u64> =
                elements.iter().map(|&it| oracle::fold(data_type, Prod, &[it, factor])).collect();
            let mut input = Buffer::new(data_type, &elements, 3);
            let mut out = Buffer::new(data_type, &elements, 1);
            // Whatever follows the factor's own bytes must not matter.
            let factor = (factor | !oracle::truncate(data_type, -1)).to_le_bytes();
            // SAFETY: separate buffers of `count` elements.
            unsafe {
                scale(data_type, out.pointer(), input.pointer(), count, factor);
                scale(data_type, input.pointer(), input.pointer(), count, factor);
            }
            assert!(out.elements() == expected, "{count} of {data_type}");
            assert!(input.elements() == expected, "{count} of {data_type}, in place");
        }
    }
}

#[test]
fn division_truncates_toward_zero() {
    let mut random = fastrand::Rng::with_seed(4);
    for data_type in DataType::ALL.into_iter().filter(|it| it.is_integer()) {
        let mut elements = samples(data_type, 301, &mut random);
        elements.extend(0..256);
        for divisor in (1..=260).chain([65_535, 65_537, 1 << 20, 1 << 31, u32::MAX - 1, u32::MAX]) {
            // An estimate goes wrong first beside a multiple of the divisor.
            let multiples = elements[..301].iter().map(|&bits| {
                let value = oracle::integer(data_type, bits);
                value - value % i128::from(divisor)
            });
            let beside = multiples.flat_map(|it| [it - 1, it, it + 1]);
            let mut elements = elements.clone();
            elements.extend(beside.map(|it| oracle::truncate(data_type, it)));
            let quotient = |&bits: &u64| {
                oracle::truncate(data_type, oracle::integer(data_type, bits) / i128::from(divisor))
            };
            let expected: Vec<u64> = elements.iter().map(quotient).collect();
            for set in InstructionSet::ALL.into_iter().filter(|set| set.is_available()) {
                let mut buffer = Buffer::new(data_type, &elements, 1);
                // SAFETY: the buffer holds that many elements.
                unsafe { divide_using(set, data_type, buffer.pointer(), elements.len(), divisor) };
                assert!(buffer.elements() == expected, "{data_type} by {divisor} with {set}");
            }
        }
    }
}

/// The average of a value from each rank, for every element of a buffer, in one step or round a ring.
fn average(set: InstructionSet, data_type: DataType, values: &[f64], is_ring: bool) -> Option<f64> {
    const COUNT: usize = 37;
    let averager = Averager::using(set, data_type, values.len() as u32)?;
    let buffer = |&it: &f64| Buffer::new(data_type, &[oracle::encode(data_type, it); COUNT], 1);
    let mut buffers: Vec<Buffer> = values.iter().map(buffer).collect();
    let out = buffers[0].pointer();
    let inputs: Vec<*const u8> = buffers.iter_mut().map(|it| it.pointer().cast_const()).collect();
    // SAFETY: every buffer holds that many elements, and the output is the first input.
    unsafe {
        if is_ring {
            for (terms, &input) in (1..).zip(&inputs[1..]) {
                averager.average(out, &[inputs[0], input], [terms, 1], COUNT);
            }
        } else {
            averager.average(out, &inputs, [1; 2], COUNT);
        }
    }
    let results = buffers[0].elements();
    assert!(results.iter().all(|&it| it == results[0]), "{data_type} with {set}");
    Some(oracle::decode(data_type, results[0]))
}

#[test]
fn averages_round_once_and_neither_overflow_nor_vanish() {
    let largest = [
        (F16, 65504.0),
        (BF16, 3.3895313892515355e38),
        (F32, f32::MAX.into()),
        (F64, f64::MAX),
        (F8E4M3, 448.0),
    ];
    let round = |data_type, value| oracle::decode(data_type, oracle::encode(data_type, value));
    for (set, is_ring) in InstructionSet::ALL.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let Some(tiny) = average(set, F16, &[1e-6; 64], is_ring) else { continue };
        assert!(tiny == round(F16, 1e-6) || is_ring && tiny > 5e-7, "{tiny}");
        for ((data_type, most), ranks) in
            largest.into_iter().flat_map(|it| (2..12).map(move |ranks| (it, ranks)))
        {
            let mean = average(set, data_type, &vec![most; ranks], is_ring).unwrap();
            assert!(mean <= most && mean > 0.7 * most, "{data_type} on {ranks}: {mean}");
        }
        let mean = average(set, BF16, &[256.0, 1.0, 1.0, 1.0, 1.0, 1.0], false);
        assert_eq!(mean, Some(round(BF16, 261.0 / 6.0)));
    }
}

#[test]
fn scalars_are_rounded_to_the_type() {
    for data_type in DataType::ALL.into_iter().filter(|it| !it.is_integer()) {
        for ranks in 1..=2048 {
            let expected = oracle::encode(data_type, 1.0 / f64::from(ranks));
            assert_eq!(
                element(data_type, 1.0 / f64::from(ranks)),
                expected.to_le_bytes(),
                "{data_type} {ranks}"
            );
        }
    }
    assert_eq!(element(I8, -2.0), [0xfe, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(element(U32, 7.0), 7u64.to_le_bytes());
    assert_eq!(element(I64, -1.0), [0xff; 8]);
}
