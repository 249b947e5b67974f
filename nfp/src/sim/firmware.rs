//! The firmware's side of the contract: the state on entry, the helpers, and the exit.
//!
//! Cards run a closed firmware, so a helper here checks every input that it might read and destroys
//! everything that it might write.

use xdpfit_world::{Errno, MapId, ProgramKind, Verdict, World, helper_result};

use super::bits::Bits;
use super::fault::Problem;
use super::machine::{Machine, STACK_ADDRESS, Shared, VECTOR_ADDRESS, VECTOR_PROGRAM_BITS, VECTOR_WORDS};
use super::memory::{BUFFER_ADDRESS, Memory, defined_bytes};
use crate::abi::{self, ExitCode, Numbering, PointerKind};
use crate::hazard::Pipeline;
use crate::profile::Helper;
use crate::{Address, Gpr, LmIndex, Profile, Trust};

/// Arbitrary contents for the firmware's bits of the packet vector, so that a change to them shows.
const VECTOR_PATTERN: [u32; VECTOR_WORDS] = [
    0x8555_4000,
    0x6b3c_91e7,
    BUFFER_ADDRESS,
    0x19d2_7a4e,
    0xa5c3_3c4a,
    0x0e22_0e22,
    0x5a9f_ff00,
    0x7431_8c65,
];

/// One packet's stay in the firmware.
pub(super) struct Firmware<'a> {
    pub(super) profile: &'a Profile,
    pub(super) kind: ProgramKind,
    pub(super) machine: &'a mut Machine,
    pub(super) memory: &'a mut Memory,
    pub(super) world: &'a mut World,
    /// Where the packet lay in its buffer on arrival.
    pub(super) arrival: std::ops::Range<usize>,
}

impl Firmware<'_> {
    /// Sets up the state in which a program starts.
    pub(super) fn enter(&mut self, trust: Trust) -> Result<(), Problem> {
        let (start, length) = (self.arrival.start, self.arrival.len());
        if length > abi::PACKET_LENGTH_MASK as usize {
            return Err(Problem::PacketTooLong(length));
        }
        self.memory.receive(self.arrival.clone(), self.profile);
        let machine = &mut *self.machine;
        machine.forget_gprs(abi::PROGRAM_GPRS);
        machine.stack.fill(Bits::JUNK);
        forget_transient_state(machine);
        machine.pipeline = Pipeline::at_entry(trust);
        machine.lowest_start = start;
        *machine.gpr(abi::STACK_BASE) = Bits::known(STACK_ADDRESS);
        machine.lm_indexes[abi::STACK_INDEX.number()] = Bits::known(STACK_ADDRESS);
        machine.lm_indexes[abi::PACKET_VECTOR_INDEX.number()] = Bits::known(VECTOR_ADDRESS);
        machine.vector = VECTOR_PATTERN.map(|value| Bits { value, undefined: u32::MAX });
        machine.vector[0] = machine.vector[0].merge(Bits::known(length as u32), abi::PACKET_LENGTH_MASK);
        machine.vector[2] = Bits::known(BUFFER_ADDRESS + start as u32);
        machine.vector[4].undefined = !abi::QUEUE_CHOSEN;
        Ok(())
    }

    /// Takes the verdict, the packet's new bounds and the chosen queue.
    pub(super) fn exit(&mut self) -> Result<Verdict, Problem> {
        self.machine.pipeline.enter_firmware(None)?;
        self.take_packet_bounds()?;
        self.memory.check_headroom(self.machine.lowest_start)?;
        let undefined = Problem::Undefined("the receive queue");
        if self.machine.fetch(abi::PV_FLAGS)?.defined_under(abi::QUEUE_CHOSEN).ok_or(undefined)? != 0 {
            allow(self.profile.capabilities.queue_select, "choosing a receive queue")?;
            self.world.queue = Some(self.machine.fetch(abi::PV_QUEUE)?.defined_under(0xff).ok_or(undefined)?);
        }
        let result = self.machine.gpr(abi::RESULT).defined().ok_or(Problem::Undefined("the verdict"))?;
        Ok(match (self.kind, ExitCode::from_result(result)) {
            (ProgramKind::Xdp, Some(ExitCode::Abort)) => Verdict::XdpAborted,
            (ProgramKind::Xdp, Some(ExitCode::Drop | ExitCode::Stolen)) => Verdict::XdpDrop,
            (ProgramKind::Xdp, Some(ExitCode::Pass)) => Verdict::XdpPass,
            (ProgramKind::Xdp, Some(ExitCode::Transmit)) => Verdict::XdpTx,
            (ProgramKind::Tc, Some(ExitCode::Drop)) => Verdict::TcShot,
            (ProgramKind::Tc, Some(ExitCode::Stolen)) => Verdict::TcStolen,
            (ProgramKind::Tc, Some(ExitCode::Pass)) => Verdict::TcUnspec,
            (ProgramKind::Tc, Some(ExitCode::Transmit)) => Verdict::TcRedirect,
            _ => return Err(Problem::ExitCode(result)),
        })
    }

    /// Gives a read of the pseudo-random CSR its value.
    pub(super) fn draw_random_number(&mut self) -> Result<(), Problem> {
        allow(self.profile.capabilities.prandom, "random numbers")?;
        self.memory.note_effect()?;
        self.machine.shared.csr_value = Some(Bits::known(self.world.prandom()));
        Ok(())
    }

    /// Checks the packet vector, and moves the packet's ends to where it says they are.
    fn take_packet_bounds(&mut self) -> Result<(), Problem> {
        let changed = |&word: &usize| {
            (self.machine.vector[word].value ^ VECTOR_PATTERN[word]) & !VECTOR_PROGRAM_BITS[word] != 0
        };
        if let Some(word) = (0..VECTOR_WORDS).find(changed) {
            return Err(Problem::PacketVector(word as u8));
        }
        let length = self.machine.fetch(abi::PV_LENGTH)?.defined_under(abi::PACKET_LENGTH_MASK);
        let length = length.ok_or(Problem::Undefined("the packet's length"))?;
        let address = self.machine.fetch(abi::PV_DATA)?.defined();
        let start = address.ok_or(Problem::Undefined("the packet's address"))? - BUFFER_ADDRESS;
        let bounds = start as usize..(start + length) as usize;
        let (capabilities, head) = (&self.profile.capabilities, &self.profile.adjust_head);
        if bounds.start != self.arrival.start {
            allow(capabilities.adjust_head, "moving the packet's start")?;
            allow(
                (head.min_offset..=head.max_offset).contains(&start),
                "moving the packet's start this far",
            )?;
        }
        allow(bounds.end == self.arrival.end || capabilities.adjust_tail, "moving the packet's end")?;
        allow(bounds == self.arrival || length >= abi::MIN_PACKET_LENGTH, "a packet shorter than 14 bytes")?;
        allow(
            bounds.end <= self.arrival.end && self.world.packet.set_bounds(bounds).is_ok(),
            "growing the packet's tail",
        )
    }

    /// Runs a helper, and gives the address that it returns to.
    pub(super) fn call(&mut self, helper: Helper) -> Result<Address, Problem> {
        self.machine.pipeline.enter_firmware(Some(helper))?;
        self.take_packet_bounds()?;
        if helper != Helper::Lookup {
            self.memory.note_effect()?;
        }
        let mut call = Call { firmware: self, helper };
        let return_address = call.check_convention()?;
        let result = match helper {
            Helper::EventOutput => helper_result(call.output_event()?),
            _ => call.access_map()?,
        };
        let machine = &mut *self.machine;
        machine.forget_gprs(0..abi::PRESERVED_GPRS.start);
        machine.forget_gprs(abi::PRESERVED_GPRS.end..abi::STACK_BASE.number);
        forget_transient_state(machine);
        for (number, word) in abi::helper_gprs(0).into_iter().zip([result as u32, (result >> 32) as u32]) {
            for gpr in [Gpr::a(number), Gpr::b(number)] {
                *machine.gpr(gpr) = Bits::known(word);
            }
        }
        Ok(return_address)
    }
}

fn allow(allowed: bool, what: &'static str) -> Result<(), Problem> {
    if allowed { Ok(()) } else { Err(Problem::NotAllowed(what)) }
}

/// What is undefined both on entry and after a helper, besides registers.
fn forget_transient_state(machine: &mut Machine) {
    machine.read_xfers().fill(Bits::JUNK);
    machine.write_xfers().fill(Bits::JUNK);
    machine.lm_indexes[LmIndex::I2.number()..].fill(Bits::JUNK);
    machine.shared = Shared::JUNK;
}

/// A helper reading its arguments.
struct Call<'a, 'b> {
    firmware: &'a mut Firmware<'b>,
    helper: Helper,
}

impl Call<'_, '_> {
    fn lacks(&self, need: &'static str) -> Problem {
        Problem::HelperArgument { helper: self.helper, need }
    }

    fn register(
        &mut self,
        gpr: Gpr,
        valid: impl Fn(u32) -> bool,
        need: &'static str,
    ) -> Result<u32, Problem> {
        self.firmware.machine.gpr(gpr).defined().filter(|&value| valid(value)).ok_or(self.lacks(need))
    }

    /// The low and high words of a BPF argument register.
    fn argument(&mut self, register: u8, need: &'static str) -> Result<[u32; 2], Problem> {
        let [low, high] = abi::helper_gprs(register).map(|number| {
            let value = self.register(Gpr::a(number), |_| true, need)?;
            self.register(Gpr::b(number), |twin| twin == value, need)
        });
        Ok([low?, high?])
    }

    fn wide_argument(&mut self, register: u8, need: &'static str) -> Result<u64, Problem> {
        self.argument(register, need).map(|[low, high]| u64::from(high) << 32 | u64::from(low))
    }

    /// Checks what every helper needs, and gives the return address.
    fn check_convention(&mut self) -> Result<Address, Problem> {
        let stack = STACK_ADDRESS..=STACK_ADDRESS + self.firmware.profile.stack_size;
        let length = self.firmware.world.packet.bytes().len();
        self.register(abi::STACK_BASE, |base| stack.contains(&base), "the base of a stack frame in gprA_22")?;
        self.register(abi::PACKET_LENGTH, |held| held as usize == length, "the packet's length in gprB_22")?;
        let is_address = |address| address < Address::LIMIT.into();
        Ok(Address(self.register(abi::RETURN_ADDRESS, is_address, "a return address in gprB_0")? as u16))
    }

    /// Copies defined bytes from a word-aligned address in the stack.
    fn stack_bytes(&self, address: u32, length: u32, need: &'static str) -> Result<Bytes, Problem> {
        let machine = &*self.firmware.machine;
        let first = machine.stack_word(address).filter(|_| address.is_multiple_of(4));
        let words = first.and_then(|first| machine.stack.get(first..first + length.div_ceil(4) as usize));
        let words = words.ok_or(self.lacks(need))?;
        let mut bytes = Bytes::from_elem(0, length as usize);
        defined_bytes(words.iter().copied(), &mut bytes)
            .ok_or(Problem::Undefined("the data passed to a helper"))?;
        Ok(bytes)
    }

    fn access_map(&mut self) -> Result<u64, Problem> {
        let id = self.register(abi::TABLE_ID, |_| true, "a table id in gprA_0")?;
        let map = self.find_map(id, Numbering::Tables).ok_or(Problem::NoSuchMap(id))?;
        let def = self.firmware.world.maps.def(map);
        let (key_size, value_size) = (def.key_size, def.value_size);
        let key_address = self.firmware.machine.lm_address(abi::STACK_INDEX)?;
        let key = self.stack_bytes(key_address, key_size, "index 0 to point at a key in the stack")?;
        let result = match self.helper {
            Helper::Update => {
                let address = self.firmware.machine.lm_address(abi::VALUE_INDEX)?;
                let value =
                    self.stack_bytes(address, value_size, "index 2 to point at a value in the stack")?;
                let flags = self.wide_argument(4, "its flags in registers 8 and 9 of both banks")?;
                let result = self.firmware.world.maps.update(map, &key, &value, flags);
                if result.is_ok() {
                    self.firmware.memory.note_store(map, 0, &value)?;
                }
                helper_result(result)
            }
            Helper::Delete => helper_result(self.firmware.world.maps.delete(map, &key)),
            _ => {
                let Firmware { world, profile, .. } = &*self.firmware;
                let exists = |&value: &_| profile.maps.creates_array_entries || world.maps.is_written(value);
                let value = world.maps.lookup(map, &key).filter(exists);
                let [low, high] = value.map_or([0, 0], |value| self.firmware.memory.pointer_to(value));
                u64::from(high) << 32 | u64::from(low)
            }
        };
        // The open firmware zeroes the rest of the key's last word.
        let machine = &mut *self.firmware.machine;
        if let (used @ 1.., Some(last)) = (key_size % 4, machine.stack_word(key_address + key_size)) {
            machine.stack[last].undefined |= u32::MAX << (8 * used);
        }
        Ok(result)
    }

    fn find_map(&self, id: u32, sequence: Numbering) -> Option<MapId> {
        let defs = self.firmware.world.maps.defs();
        let mut numbered = defs.filter(|(_, def)| abi::numbering(def) == Some(sequence)).map(|(map, _)| map);
        numbered.nth(id.checked_sub(1)? as usize)
    }

    fn output_event(&mut self) -> Result<Result<(), Errno>, Problem> {
        let [id, _] = self.argument(2, "a map's id in registers 4 and 5 of both banks")?;
        // The driver's images hold whatever id the kernel gave the map, which can only mean the sole one.
        let sole = self
            .find_map(1, Numbering::EventArrays)
            .filter(|_| self.find_map(2, Numbering::EventArrays).is_none());
        let map = sole.or(self.find_map(id, Numbering::EventArrays)).ok_or(Problem::NoSuchMap(id))?;
        let flags = self.wide_argument(3, "its flags in registers 6 and 7 of both banks")?;
        let size = self.wide_argument(5, "a size in registers 10 and 11 of both banks")?;
        let size = u16::try_from(size).map_err(|_| self.lacks("a size below 65536"))?;
        let index = self.firmware.machine.lm_address(abi::STACK_INDEX)?;
        self.register(abi::STACK_BASE, |base| base == index, "index 0 at the frame's base")?;
        let data = self.event_data(size)?;
        Ok(self.firmware.world.output_event(map, flags, &data))
    }

    fn event_data(&mut self, size: u16) -> Result<Bytes, Problem> {
        const KIND: &str = "the kind of its data pointer in gprA_1";
        let kind = self.register(abi::EVENT_DATA_KIND, |_| true, KIND)?;
        let kind = PointerKind::from_number(kind).ok_or(self.lacks(KIND))?;
        if size == 0 {
            return Ok(Bytes::new());
        }
        let place = match (kind, self.argument(4, "a data pointer in registers 8 and 9 of both banks")?) {
            (PointerKind::Stack, [address, 0]) => {
                return self.stack_bytes(address, size.into(), "its data to start on a word of the stack");
            }
            (PointerKind::Packet, [address, 0]) => Memory::buffer_place(address)?,
            (PointerKind::MapValue, [low, high]) => self.firmware.memory.value_place(low, high)?,
            _ => return Err(self.lacks("a data pointer of the kind that gprA_1 names")),
        };
        let (mut bytes, mut undefined) =
            (Bytes::from_elem(0, size.into()), Bytes::from_elem(0xff, size.into()));
        let Firmware { memory, machine, world, .. } = &*self.firmware;
        memory.read(place, &mut bytes, &mut undefined, machine.lowest_start, world)?;
        if undefined.contains(&0xff) {
            Err(Problem::Undefined("the data passed to a helper"))
        } else {
            Ok(bytes)
        }
    }
}

type Bytes = smallvec::SmallVec<[u8; 64]>;
