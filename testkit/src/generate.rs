//! Seeded random programs that the kernel accepts, and whose results do not depend on the engine.
//!
//! Programs are valid by construction. Between any two statements, every register holds a defined
//! scalar unless an enclosing statement has reserved it for a pointer or a loop counter, and the same
//! windows of the stack hold scalars. No pointer's address, random number or fresh headroom reaches a
//! result. The registers start from packet bytes, so that little folds away, and end up in the packet.

macro_rules! emit {
    ($generator:expr, $($format:tt)*) => {{
        let line = format!($($format)*);
        $generator.frame.lines.push(line);
    }};
}

mod arithmetic;
mod control;
mod frame;
mod helpers;
mod idioms;
mod inputs;
mod memory;
mod pointers;

use fastrand::Rng;
use xdpfit_bpf::ProgramKind;

use self::control::Callee;
use self::frame::Frame;
use crate::Case;

/// What programs may contain, beyond what the driver accepts.
#[derive(Clone, Copy, Debug)]
pub struct Features {
    /// About how many statements the entry function has; each is a few instructions.
    pub statements: usize,
    /// One program in eight is for TC, and may use `LD_ABS` and `LD_IND`.
    pub tc: bool,
    /// Sign extension, `bswap`, `gotol` and, with `any_arithmetic`, signed division. Also `le`.
    pub cpu_v4: bool,
    /// Modulo, and multiplication, division and shifts with any operands.
    pub any_arithmetic: bool,
    /// Stores of immediates.
    pub store_immediate: bool,
    /// Variable offsets into the stack.
    pub variable_stack_offsets: bool,
    /// Variable offsets into map values.
    pub variable_map_offsets: bool,
    /// Narrow accesses to a caller's frame.
    pub narrow_caller_access: bool,
    /// Keys and values for map helpers in the packet or in a map value.
    pub keys_outside_stack: bool,
    /// Fetch-and-add whose result is unused.
    pub unused_fetch: bool,
    /// Every atomic operation, on the stack.
    pub stack_atomics: bool,
    /// Constant `.rodata`.
    pub rodata: bool,
    /// A TC verdict that is not a constant.
    pub variable_tc_verdict: bool,
    /// Pointers used as numbers, wherever the result does not depend on their addresses.
    pub pointers_as_numbers: bool,
    /// Checksum folds, terms that are masked by a bit, and switches.
    pub long_idioms: bool,
    /// What no card can do: stores to map values and global data, and every atomic operation on them.
    pub host_only: bool,
}

impl Features {
    /// What the driver accepts, apart from the odd program that meets one of its quirks. Some of
    /// these it translates wrongly.
    pub const DRIVER: Self = Self {
        statements: 24,
        tc: true,
        cpu_v4: false,
        any_arithmetic: false,
        store_immediate: false,
        variable_stack_offsets: false,
        variable_map_offsets: false,
        narrow_caller_access: false,
        keys_outside_stack: false,
        unused_fetch: false,
        stack_atomics: false,
        rodata: false,
        variable_tc_verdict: false,
        pointers_as_numbers: false,
        long_idioms: false,
        host_only: false,
    };

    /// What `opt` fixes without `--port`.
    pub const FIXABLE: Self = Self {
        cpu_v4: true,
        any_arithmetic: true,
        store_immediate: true,
        variable_stack_offsets: true,
        narrow_caller_access: true,
        keys_outside_stack: true,
        unused_fetch: true,
        ..Self::DRIVER
    };

    /// What `jit` compiles.
    pub const JIT: Self = Self {
        variable_map_offsets: true,
        stack_atomics: true,
        rodata: true,
        variable_tc_verdict: true,
        pointers_as_numbers: true,
        long_idioms: true,
        ..Self::FIXABLE
    };

    /// What the interpreter runs.
    pub const ALL: Self = Self { host_only: true, ..Self::JIT };
}

/// The program, map entries and packets for `seed`.
pub fn generate(seed: u64, features: Features) -> Case {
    let mut rng = Rng::with_seed(seed);
    let kind = if features.tc && rng.u8(..8) == 0 { ProgramKind::Tc } else { ProgramKind::Xdp };
    let mut generator = Generator {
        features,
        kind,
        key_size: [4, 4, 6, 8, 12][rng.usize(..5)],
        menu: menu(&mut rng, features),
        frame: Frame::default(),
        callees: Vec::new(),
        labels: 0,
        adjustments: 0,
        rng,
    };
    generator.entry_function();
    let mut lines = generator.declarations();
    lines.append(&mut generator.frame.lines);
    lines.extend(generator.callees.iter().flat_map(|callee| callee.lines.clone()));
    let text = lines.join("\n");
    let program = text.parse().unwrap_or_else(|error| panic!("seed {seed}: {error}\n{text}"));
    Case { program, maps: generator.entries(), packets: generator.packets() }
}

struct Generator {
    rng: Rng,
    features: Features,
    kind: ProgramKind,
    /// The size of the hash table's key.
    key_size: i32,
    /// The kinds of statement, each repeated by its weight in this program.
    menu: Vec<Statement>,
    /// The function that is being written.
    frame: Frame,
    callees: Vec<Callee>,
    labels: u32,
    /// How many calls move an end of the packet.
    adjustments: u32,
}

/// Writes one statement or, if it does not fit here, nothing.
type Statement = fn(&mut Generator) -> Option<()>;

/// Each kind of statement, with its usual weight.
const STATEMENTS: [(usize, Statement); 23] = [
    (16, Generator::alu),
    (4, Generator::unary),
    (3, Generator::constant),
    (6, Generator::idiom),
    (8, Generator::load),
    (8, Generator::store),
    (3, Generator::gather),
    (2, Generator::scatter),
    (2, Generator::copy),
    (1, Generator::spill_pointer),
    (3, Generator::atomic),
    (5, Generator::with_packet),
    (2, Generator::with_stack),
    (1, Generator::with_global_data),
    (2, Generator::read_context),
    (6, Generator::branch),
    (2, Generator::escape),
    (2, Generator::counted_loop),
    (1, Generator::packet_loop),
    (4, Generator::call),
    (4, Generator::with_lookup),
    (2, Generator::change_map),
    (2, Generator::other_helper),
];

const POINTER_STATEMENTS: [(usize, Statement); 3] = [
    (1, Generator::compare_objects),
    (1, Generator::measure_object),
    (1, Generator::measure_across_adjustment),
];

const IDIOM_STATEMENTS: [(usize, Statement); 3] =
    [(1, Generator::checksum_fold), (1, Generator::masked_terms), (1, Generator::switch)];

/// Each program favours some kinds of statement and lacks others, which makes dense runs of each likely.
fn menu(rng: &mut Rng, features: Features) -> Vec<Statement> {
    // This one always fits.
    let mut menu: Vec<Statement> = vec![Generator::alu];
    let optional = [
        features.pointers_as_numbers.then_some(POINTER_STATEMENTS),
        features.long_idioms.then_some(IDIOM_STATEMENTS),
    ];
    for (weight, statement) in STATEMENTS.into_iter().chain(optional.into_iter().flatten().flatten()) {
        menu.extend(std::iter::repeat_n(statement, weight * [0, 1, 1, 2, 4][rng.usize(..5)]));
    }
    menu
}

impl Generator {
    /// Writes up to `count` statements, as far as the function's budget allows.
    fn statements(&mut self, count: usize) {
        for _ in 0..count {
            let Some(budget) = self.frame.budget.checked_sub(1) else { return };
            self.frame.budget = budget;
            while self.menu[self.rng.usize(..self.menu.len())](self).is_none() {}
        }
    }

    /// The statements inside another.
    fn body(&mut self) {
        let count = self.rng.usize(1..=5);
        self.statements(count);
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn label(&mut self) -> String {
        self.labels += 1;
        format!("l{}", self.labels)
    }
}
