//! Which bytes of the packet each value of a run was computed from.

use std::collections::HashMap;

use xdpfit_bpf::{AluOp, Helper, Insn, Interpreter, MapId, Operand, Program, Reg};

/// Only this many bytes are remembered of a value: the last ones in the packet.
const MOST_BYTES: usize = 8;

/// Offsets in the packet, in order.
pub(super) type Bytes = Vec<usize>;

/// A lookup, with the packet byte that each byte of its key is taken to be a copy of.
#[derive(Clone)]
pub(super) struct Lookup {
    pub(super) map: MapId,
    pub(super) key: Vec<Option<usize>>,
}

#[derive(Default)]
pub(super) struct Taint {
    registers: [Bytes; 11],
    saved: Vec<Vec<Bytes>>,
    /// By address, for each byte that has been stored outside the packet.
    memory: HashMap<u64, Bytes>,
    /// The map that each register was last given.
    maps: [Option<MapId>; 11],
    pub(super) last_lookup: Option<Lookup>,
}

fn union<'a>(sets: impl IntoIterator<Item = &'a Bytes>) -> Bytes {
    let mut all = Vec::from_iter(sets.into_iter().flatten().copied());
    all.sort_unstable();
    all.dedup();
    all.split_off(all.len().saturating_sub(MOST_BYTES))
}

impl Taint {
    pub(super) fn of(&self, reg: Reg) -> &Bytes {
        &self.registers[reg.index()]
    }

    /// Accounts for `insn`, which the interpreter is about to run.
    pub(super) fn step(&mut self, program: &Program, interpreter: &Interpreter<'_>, insn: Insn) {
        let address = |base: Reg, offset: i16| interpreter.reg(base).wrapping_add_signed(offset.into());
        let result = match insn {
            Insn::Load { size, base, offset, .. } => {
                let start = address(base, offset);
                match interpreter.packet_offset(start) {
                    Some(first) => Vec::from_iter(first..first + size.bytes() as usize),
                    None => union(
                        (0..size.bytes()).filter_map(|byte| self.memory.get(&(start + u64::from(byte)))),
                    ),
                }
            }
            Insn::Store { size, base, offset, src } => {
                let stored = src.reg().map_or_else(Bytes::new, |reg| self.of(reg).clone());
                for byte in 0..size.bytes() as usize {
                    // As many bytes as are stored are most likely a plain copy.
                    let own = if stored.len() == size.bytes() as usize {
                        vec![stored[byte]]
                    } else {
                        stored.clone()
                    };
                    self.memory.insert(address(base, offset).wrapping_add(byte as u64), own);
                }
                return;
            }
            Insn::Call { .. } => {
                return self.saved.push(Reg::CALLEE_SAVED.map(|reg| self.of(reg).clone()).into());
            }
            Insn::Exit => {
                for (reg, bytes) in Reg::CALLEE_SAVED.into_iter().zip(self.saved.pop().unwrap_or_default()) {
                    self.registers[reg.index()] = bytes;
                }
                return;
            }
            Insn::CallHelper { helper: Helper::MAP_LOOKUP_ELEM } => {
                self.last_lookup = self.lookup(program, interpreter.reg(Reg::R2));
                Bytes::new()
            }
            _ => union(insn.uses().map(|reg| self.of(reg))),
        };
        if let Some(dst) = insn.defines() {
            self.registers[dst.index()] = result;
            self.maps[dst.index()] = match insn {
                Insn::Alu { op: AluOp::Mov, src: Operand::Reg(src), .. } => self.maps[src.index()],
                _ => insn.map(),
            };
        }
    }

    fn lookup(&self, program: &Program, key: u64) -> Option<Lookup> {
        let map = self.maps[Reg::R1.index()]?;
        let source = |byte| self.memory.get(&key.wrapping_add(byte)).and_then(|bytes| bytes.last().copied());
        Some(Lookup { map, key: (0..program.maps.get(map.index())?.key_size.into()).map(source).collect() })
    }
}
