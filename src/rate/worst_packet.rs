//! Looks for a packet that takes the heaviest path.
//!
//! A packet is run beside the verifier's paths until a jump goes the lighter way. The bytes that the jump's operands
//! came from are then changed until it goes the other way and every earlier jump still goes as it did. A jump that
//! cannot be flipped is left as it is. There is no solver, so the result may fall short of the bound.

use xdpfit_bpf::{Insn, Interpreter, Operand, Reg};
use xdpfit_nfp::rate::MIN_FRAME;
use xdpfit_verifier_sim::{Heaviest, Paths, Step};
use xdpfit_world::{Maps, World};

use super::Code;
use super::taint::{Bytes, Lookup, Taint};

/// The instructions that a search may interpret in all: about half a second.
const BUDGET: u64 = 20_000_000;
/// Setting up a run counts as this many.
const SET_UP: u64 = 200;
/// How often the search starts again, while the budget lasts.
const ATTEMPTS: u32 = 32;
/// How many of a map's keys are tried.
const MOST_KEYS: usize = 16;

/// A jump that went the lighter way.
struct Deviation {
    /// How many instructions ran before it.
    position: usize,
    /// The step that should have followed it.
    wanted: Step,
    /// Each operand's value, and the bytes that it came from.
    operands: [(u64, Bytes); 2],
    /// The offsets in the packet that the operands point to.
    offsets: Vec<usize>,
    lookup: Option<Lookup>,
}

struct Search<'a> {
    code: &'a Code<'a>,
    paths: &'a Paths,
    heaviest: Heaviest<'a>,
    maps: &'a Maps,
    world: World,
    /// Whether a run can change the maps, so that they have to be put back for the next.
    changes_maps: bool,
    spent: u64,
}

pub(super) fn search(code: &Code<'_>, paths: &Paths, maps: &Maps) -> Option<Vec<u8>> {
    let heaviest = paths.heaviest(code.profile.inline_mtu, |slot, next| code.weight(slot, next));
    let length = heaviest.packet_length().max(MIN_FRAME) as usize;
    let changes_map = |(_, insn)| match insn {
        Insn::CallHelper { helper } => helper.signature().is_some_and(|signature| signature.changes_map()),
        _ => false,
    };
    let mut search = Search {
        code,
        paths,
        heaviest,
        maps,
        world: World::new(maps.clone(), code.profile.room()),
        changes_maps: code.program.code.iter().any(changes_map),
        spent: 0,
    };

    // The heaviest path may be impossible, and a jump that is flipped toward it then shuts out a possible one. So
    // later attempts leave some jumps as they are.
    let mut rng = fastrand::Rng::with_seed(0);
    let mut best = search.attempt(vec![0; length], || true);
    for _ in 1..ATTEMPTS {
        if search.spent >= BUDGET {
            break;
        }
        let start = if rng.bool() { best.1.clone() } else { Vec::from_iter((0..length).map(|_| rng.u8(..))) };
        best = best.max(search.attempt(start, || rng.u8(..8) != 0));
    }
    best.0.map(|_| best.1)
}

impl Search<'_> {
    /// Goes through the jumps of `packet` once, flipping those that `wants_flipped` picks. Gives the heaviest packet
    /// on the way, after its weight.
    fn attempt(
        &mut self,
        mut packet: Vec<u8>,
        mut wants_flipped: impl FnMut() -> bool,
    ) -> (Option<u64>, Vec<u8>) {
        let (mut best, mut settled) = ((self.weight(&packet), packet.clone()), 0);
        while self.spent < BUDGET
            && let Some(deviation) = self.first_deviation(&packet, settled)
        {
            settled = deviation.position + 1;
            if let Some(flipped) = wants_flipped().then(|| self.flip(&packet, &deviation)).flatten() {
                packet = self.heaviest_repetition(&packet, flipped, &deviation);
                best = best.max((self.weight(&packet), packet.clone()));
            }
        }
        best
    }

    /// Runs `packet`, showing `visit` each step with its position before the instruction runs, until it returns false.
    /// Gives the weight so far, unless the run fails.
    fn run(
        &mut self,
        packet: &[u8],
        mut visit: impl FnMut(usize, Step, &Interpreter<'_>) -> bool,
    ) -> Option<u64> {
        if self.changes_maps {
            self.world.maps.clone_from(self.maps);
        }
        self.world.receive(packet);
        self.spent += SET_UP;
        let mut interpreter = Interpreter::new(self.code.program, &mut self.world);
        let (mut step, mut weight) = (Step::FIRST, 0);
        for position in 0.. {
            self.spent += 1;
            if !visit(position, step, &interpreter) || interpreter.step().ok()?.is_some() {
                break;
            }
            let (slot, next) = (self.paths.slot(step), interpreter.slot());
            weight += self.code.weight(slot, Some(next));
            let onward = self.paths.successors(step).filter(|&step| self.paths.slot(step) == next);
            step = onward.max_by_key(|&step| self.heaviest.weight_from(step))?;
        }
        Some(weight)
    }

    fn weight(&mut self, packet: &[u8]) -> Option<u64> {
        self.run(packet, |_, _, _| true)
    }

    /// The first jump from position `from` on that goes the lighter way.
    fn first_deviation(&mut self, packet: &[u8], from: usize) -> Option<Deviation> {
        let (program, paths) = (self.code.program, self.paths);
        let mut steps = Vec::new();
        self.run(packet, |_, step, _| {
            steps.push(step);
            true
        });
        let lighter_way = |position: usize| {
            let wanted = self.heaviest.after(steps[position])?;
            (paths.slot(wanted) != paths.slot(steps[position + 1])).then_some((position, wanted))
        };
        let (position, wanted) = (from..steps.len().saturating_sub(1)).find_map(lighter_way)?;

        let (mut taint, mut deviation) = (Taint::default(), None);
        self.run(packet, |now, step, interpreter| {
            let insn = program.code[paths.slot(step)];
            if let (true, Insn::Branch { left, right, .. }) = (now == position, insn) {
                let of_register = |reg: Reg| (interpreter.reg(reg), taint.of(reg).clone());
                let right = match right {
                    Operand::Reg(reg) => of_register(reg),
                    Operand::Imm(imm) => (imm as u64, Bytes::new()),
                };
                let operands = [of_register(left), right];
                let offsets =
                    operands.iter().filter_map(|&(value, _)| interpreter.packet_offset(value)).collect();
                deviation =
                    Some(Deviation { position, wanted, operands, offsets, lookup: taint.last_lookup.take() });
            }
            taint.step(program, interpreter, insn);
            now < position
        });
        // Following the bytes is several times slower than running.
        self.spent += 8 * position as u64;
        deviation
    }

    /// Whether `packet` gets to the deviation, and goes the wanted way there.
    fn is_flipped(&mut self, packet: &[u8], deviation: &Deviation) -> bool {
        let mut is_flipped = false;
        self.run(packet, |position, step, _| {
            is_flipped = position == deviation.position + 1 && step == deviation.wanted;
            position <= deviation.position
        });
        is_flipped
    }

    fn flip(&mut self, packet: &[u8], deviation: &Deviation) -> Option<Vec<u8>> {
        let longest = self.code.profile.inline_mtu as usize;
        let lengths =
            deviation.offsets.iter().flat_map(|&offset| [offset, offset + 1, offset.saturating_sub(1)]);
        let resized =
            lengths.filter(|length| (MIN_FRAME as usize..=longest).contains(length)).map(|length| {
                Vec::from_iter(
                    packet.iter().copied().chain(std::iter::repeat(packet[packet.len() - 1])).take(length),
                )
            });
        let keys =
            deviation.lookup.iter().filter(|_| deviation.operands.iter().all(|(value, _)| *value == 0));
        let maps = self.maps;
        let hits = keys.flat_map(|Lookup { map, key }| {
            let entries = maps.entries(*map).into_iter().take(MOST_KEYS);
            entries.map(move |(bytes, _)| {
                changed(packet, key.iter().zip(bytes).filter_map(|(at, byte)| Some(((*at)?, byte))))
            })
        });
        let [left, right] = &deviation.operands;
        let numbers = [(left, right.0), (right, left.0)];
        let numbers =
            numbers.into_iter().flat_map(|((own, bytes), other)| other_numbers(packet, bytes, *own, other));
        let single_bytes = left
            .1
            .iter()
            .chain(&right.1)
            .rev()
            .take(4)
            .flat_map(|&at| (0..=255).map(move |byte| [(at, byte)]));

        let candidates =
            resized.chain(hits).chain(numbers).chain(single_bytes.map(|change| changed(packet, change)));
        for candidate in candidates {
            if self.spent > BUDGET {
                break;
            } else if self.is_flipped(&candidate, deviation) {
                return Some(candidate);
            }
        }
        None
    }

    /// In a loop, what helped in one iteration is likely to in the rest. So the bytes that have changed are also
    /// repeated to the end of the packet, and the heavier packet is kept.
    fn heaviest_repetition(&mut self, before: &[u8], flipped: Vec<u8>, deviation: &Deviation) -> Vec<u8> {
        let Some(last) = before.iter().zip(&flipped).rposition(|(old, new)| old != new) else {
            return flipped;
        };
        let mut best = (self.weight(&flipped), flipped.clone());
        for period in [1, 2, 4].into_iter().filter(|&period| period <= last) {
            let mut repeated = flipped.clone();
            (last + 1..repeated.len()).for_each(|at| repeated[at] = repeated[at - period]);
            let weight = self.weight(&repeated);
            if weight > best.0 && self.is_flipped(&repeated, deviation) {
                best = (weight, repeated);
            }
        }
        best.1
    }
}

fn changed(packet: &[u8], changes: impl IntoIterator<Item = (usize, u8)>) -> Vec<u8> {
    let mut packet = packet.to_vec();
    for (at, byte) in changes {
        if let Some(old) = packet.get_mut(at) {
            *old = byte;
        }
    }
    packet
}

/// Packets in which an operand that is `own`, and comes from `bytes`, may be at or beside `other`. The bytes are
/// taken as one number in either order, which the program may have added to or xored.
fn other_numbers(packet: &[u8], bytes: &Bytes, own: u64, other: u64) -> Vec<Vec<u8>> {
    let mut packets = Vec::new();
    for order in
        [bytes.clone(), bytes.iter().rev().copied().collect()].into_iter().filter(|order| !order.is_empty())
    {
        let now = order
            .iter()
            .rev()
            .fold(0, |number, &at| number << 8 | u64::from(packet.get(at).copied().unwrap_or(0)));
        for target in [other, other.wrapping_add(1), other.wrapping_sub(1)] {
            for number in [now.wrapping_add(target.wrapping_sub(own)), now ^ own ^ target, target] {
                packets.push(changed(packet, order.iter().copied().zip(number.to_le_bytes())));
            }
        }
    }
    packets
}
