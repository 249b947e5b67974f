//! The assembler, checked against GNU's text, the driver's bits and what its images do.

use std::fs;

use xdpfit_nfp::asm::{self, Source};
use xdpfit_nfp::{Image, Insn, Profile, Trust, gnu};
use xdpfit_testkit::{corpus, root};

use crate::{assemble, driver, run, simulate};

/// Each program of `tests/corpus/limit`, with its published words and cycles.
const LIMITS: [(&str, usize, u64); 3] =
    [("port80_count", 33, 242), ("vxlan_decap", 62, 501), ("icmp_echo", 60, 470)];

/// Checks an image against the kernel on the capture, and against the interpreter on damaged packets.
fn check_against_its_bpf(name: &str, image: &Image) -> u64 {
    let entry = corpus::get(&format!("{name}.v3"));
    let mut case = entry.case();
    let (outcome, cost) = simulate(&case, image, Trust::Settled).unwrap();
    assert_eq!(outcome.check(&entry.kernel()), Ok(()), "{name}");

    let mut random = fastrand::Rng::with_seed(8);
    let damage = |original: &Vec<u8>| {
        let mut packet = original.clone();
        let position = random.usize(..packet.len().min(70));
        match random.u8(..4) {
            0 => packet.truncate(position.max(14)),
            1 => packet[position] = random.u8(..),
            _ => packet[position] ^= 1 << random.u8(..8),
        }
        packet
    };
    case.packets = case.packets.iter().cycle().take(4000).map(damage).collect();
    let (outcome, _) = simulate(&case, image, Trust::Settled).unwrap();
    assert_eq!(outcome.check(&case.interpret(Profile::default().room()).unwrap()), Ok(()), "{name}");
    cost.cycles
}

#[test]
fn listings_assemble_to_what_they_say() {
    for (name, words, cycles) in LIMITS {
        let listing = fs::read_to_string(corpus::folder().join(format!("limit/{name}.txt"))).unwrap();
        let image = assemble(&listing);
        assert_eq!(
            image.words().iter().map(|&word| gnu::disassemble(word) + "\n").collect::<String>(),
            listing
        );
        assert_eq!((image.words().len(), check_against_its_bpf(name, &image)), (words, cycles), "{name}");
    }
}

#[test]
fn examples_match_the_kernel_and_are_no_larger_than_the_listings() {
    let read = |name: &str| {
        let text = fs::read_to_string(root().join("examples/microcode").join(name)).unwrap();
        Source { name: name.to_owned(), text }
    };
    for (name, words, cycles) in LIMITS {
        let assembly =
            asm::assemble([read(&format!("{name}.uc"))], &Profile::default(), &mut |name, _| Ok(read(name)));
        assert_eq!(assembly.diagnostics, [], "{name}");
        let image = assembly.image.unwrap();
        assert_eq!((image.words().len(), check_against_its_bpf(name, &image)), (words, cycles), "{name}");
    }
}

#[test]
fn the_drivers_images_come_back_from_their_source() {
    for (entry, image) in driver::images() {
        let source = asm::to_source(&image, &Profile::default());
        assert!(!source.contains(".word") && !source.contains("[."), "{}", entry.label());
        assert!(assemble(&source) == image, "{}", entry.label());
    }
}

#[test]
fn disassembled_source_can_be_edited() {
    for entry in corpus::accepted().into_iter().filter(|entry| entry.cpu == "v3") {
        let source = asm::to_source(&Image::from_words(entry.driver().image), &Profile::default());
        let moved = assemble(&format!(".unchecked\nnop\nnop\nnop\n{source}"));
        let (outcome, _) = simulate(&entry.case(), &moved, Trust::Inferred).unwrap();
        assert_eq!(outcome.check(&entry.kernel().on_card()), Ok(()), "{}", entry.label());
    }
}

#[test]
fn any_words_come_back_from_their_source() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..10 {
        let mut words: Vec<u64> =
            (0..1000).map(|_| crate::gnu::random_word(&mut random) & ((1 << 45) - 1)).collect();
        let canonical = |word: &u64| Insn::new(Insn::decode(*word)?.form()).ok().map(Insn::encode);
        words.extend(words.iter().filter_map(canonical).collect::<Vec<_>>());
        let image = assemble(&asm::to_source(&Image::from_words(words.clone()), &Profile::default()));
        let bits: Vec<u64> = image.words().iter().map(|word| word & ((1 << 45) - 1)).collect();
        assert!(bits[..words.len()] == words);
    }
}

/// A random condition on `x`, `y` and `z`, as source and as its value in C.
struct Conditions {
    random: fastrand::Rng,
    values: [u32; 3],
    unsigned: bool,
}

const EDGES: [u32; 10] = [0, 1, 5, 31, 0xff, 0x100, 0x1234_5678, 0x7fff_ffff, 0x8000_0000, u32::MAX];

impl Conditions {
    fn value(&mut self, depth: u8) -> (String, u32) {
        let variable = self.random.usize(..3);
        let (name, value) = (["x", "y", "z"][variable], self.values[variable]);
        if depth == 0 || self.random.bool() {
            return (name.to_owned(), value);
        }
        let ((left_text, left), (right_text, right)) = (self.value(depth - 1), self.operand(depth - 1));
        let amount = self.random.u32(..32);
        match self.random.u8(..12) {
            0 => (format!("({left_text} + {right_text})"), left.wrapping_add(right)),
            1 => (format!("({right_text} - {left_text})"), right.wrapping_sub(left)),
            2 => (format!("({left_text} & {right_text})"), left & right),
            3 => (format!("({right_text} | {left_text})"), left | right),
            4 => (format!("({left_text} ^ {right_text})"), left ^ right),
            5 => (format!("({left_text} << {amount})"), left << amount),
            6 => (format!("({left_text} >> {amount})"), left >> amount),
            7 => (format!("({right_text} >> {name})"), right >> (value % 32)),
            8 => (format!("(~{left_text})"), !left),
            9 => (format!("(-{left_text})"), left.wrapping_neg()),
            10 => (format!("bit({left_text}, {amount})"), left >> amount & 1),
            _ => (format!("byte({left_text}, {})", amount % 4), left >> (8 * (amount % 4)) & 0xff),
        }
    }

    fn operand(&mut self, depth: u8) -> (String, u32) {
        let constant = EDGES[self.random.usize(..EDGES.len())];
        if self.random.bool() { (format!("{constant:#x}"), constant) } else { self.value(depth) }
    }

    fn condition(&mut self, depth: u8) -> (String, bool) {
        if depth > 0 && self.random.bool() {
            let ((left_text, left), (right_text, right)) =
                (self.condition(depth - 1), self.condition(depth - 1));
            return match self.random.u8(..3) {
                0 => (format!("({left_text} && {right_text})"), left && right),
                1 => (format!("({left_text} || {right_text})"), left || right),
                _ => (format!("!({left_text})"), !left),
            };
        }
        let mut sides = [self.value(2), self.operand(2)];
        if self.random.u8(..7) == 0 {
            return (sides[0].0.clone(), sides[0].1 != 0);
        }
        self.random.shuffle(&mut sides);
        let [(left_text, left), (right_text, right)] = sides;
        let order = if self.unsigned { left.cmp(&right) } else { (left as i32).cmp(&(right as i32)) };
        let tests = [
            ("==", order.is_eq()),
            ("!=", order.is_ne()),
            ("<", order.is_lt()),
            ("<=", order.is_le()),
            (">", order.is_gt()),
            (">=", order.is_ge()),
        ];
        let (operator, holds) = tests[self.random.usize(..tests.len())];
        (format!("{left_text} {operator} {right_text}"), holds)
    }
}

#[test]
fn conditions_mean_what_they_do_in_c() {
    for seed in 0..1500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let values = [(); 3].map(|()| EDGES[random.usize(..EDGES.len())]);
        let mut conditions = Conditions { unsigned: random.bool(), random, values };
        let (condition, holds) = conditions.condition(3);
        let load = |(name, value): (&str, u32)| {
            format!("immed[{name}, {}]\nimmed_w1[{name}, {}]\n", value & 0xffff, value >> 16)
        };
        let loads: String = ["x", "y", "z"].into_iter().zip(values).map(load).collect();
        let keyword = if conditions.unsigned { ".if_unsigned" } else { ".if" };
        let source = format!(
            ".reg x y z\n{loads}{keyword} ({condition})\nimmed[gprA_0, 0x110000]\n.else\nimmed[gprA_0, 0x220000]\n.endif\nbr[firmware_done#]"
        );
        assert_eq!(run(&source).map(|verdict| verdict.forwards()), Ok(holds), "{source}");
    }
}

/// Sums of many short-lived registers, around loops and helper calls, so that registers must be shared.
#[test]
fn registers_are_shared_only_where_that_is_safe() {
    for seed in 0..30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut source = ".reg total iterations\nimmed[gprB_22, 0x3fff]\nalu[gprB_22, gprB_22, AND, *l$index1]\nimmed[total, 0]\n".to_owned();
        let (mut live, mut expected) = (Vec::new(), 0);
        for name in 0..150 {
            let value = random.u32(..256);
            source += &format!(".reg r{name}\nimmed[r{name}, {value}]\n");
            live.push((name, value));
            if random.u8(..10) == 0 {
                source += &format!(
                    "immed[*l$index0, 0]\nbr[firmware_lookup#], defer[2]\nimmed[gprA_0, 1]\nload_addr[gprB_0, back{name}#]\nback{name}#:\n"
                );
            }
            if live.len() > 5 {
                let (name, value) = live.swap_remove(random.usize(..live.len()));
                let iterations = random.u32(1..4);
                source += &format!(
                    "immed[iterations, {iterations}]\n.repeat\n.begin\n.reg copy\nalu[copy, --, B, r{name}]\nalu[total, total, +, copy]\n.end\n\
                     alu[iterations, iterations, -, 1]\n.until (iterations == 0)\n"
                );
                expected += iterations * value;
            }
        }
        source += &format!(
            "immed[gprA_0, 0x220000]\n.if (total == {expected})\nimmed[gprA_0, 0x110000]\n.endif\nbr[firmware_done#]"
        );
        assert_eq!(run(&source).map(|verdict| verdict.forwards()), Ok(true), "seed {seed}");
    }
}

#[test]
fn damaged_source_is_refused_without_a_panic() {
    let folder = root().join("examples/microcode");
    let text = ["xdp.uc", "icmp_echo.uc"]
        .map(|name| fs::read_to_string(folder.join(name)).unwrap())
        .concat()
        .replace("#include", "//");
    let pieces: Vec<&str> = text.split_inclusive(|character: char| !character.is_alphanumeric()).collect();
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..500 {
        let mut damaged = pieces.clone();
        for _ in 0..random.u8(1..4) {
            damaged[random.usize(..pieces.len())] =
                ["", "é", "/**/", pieces[random.usize(..pieces.len())]][random.usize(..6).min(3)];
        }
        let assembly = crate::try_assemble(&damaged.concat());
        let has_error =
            assembly.diagnostics.iter().any(|diagnostic| diagnostic.severity == asm::Severity::Error);
        assert_eq!(assembly.image.is_none(), has_error);
        for excerpt in assembly.diagnostics.iter().flat_map(|diagnostic| &diagnostic.excerpts) {
            assert!(excerpt.text.get(excerpt.span.clone()).is_some(), "{excerpt:?}");
        }
    }
}
