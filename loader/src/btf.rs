//! The least BTF that makes the kernel treat a [`Program`] as it would treat its object.
//!
//! Types matter to the verifier in few places: the signatures of global functions, callbacks, and a spin lock in
//! a map value. A program may have been rewritten or generated, so these are described afresh.

use aya_obj::btf::BtfKind;
use aya_obj::generated::bpf_func_info;
use xdpfit_bpf::{Insn, Linkage, MapDef, Param, Program, ProgramKind};

const MAGIC_AND_VERSION: u32 = 0x0001_eb9f;
const HEADER_BYTES: u32 = 24;
const VOID: u32 = 0;

/// Types under construction. Each method adds one and returns its id.
pub(crate) struct Types {
    words: Vec<u32>,
    strings: Vec<u8>,
    count: u32,
}

impl Types {
    pub(crate) fn new() -> Self {
        Self { words: Vec::new(), strings: vec![0], count: 0 }
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let type_bytes = size_of_val(&self.words[..]) as u32;
        let header = [MAGIC_AND_VERSION, HEADER_BYTES, 0, type_bytes, type_bytes, self.strings.len() as u32];
        let words = header.iter().chain(&self.words).flat_map(|word| word.to_le_bytes());
        words.chain(self.strings.iter().copied()).collect()
    }

    /// Describes every function of `program`, or returns `None` if the kernel needs no description.
    pub(crate) fn functions(&mut self, program: &Program) -> Option<Vec<bpf_func_info>> {
        let has_global = program.functions.iter().any(|function| function.linkage != Linkage::Static);
        if !has_global && !program.code.iter().any(|(_, insn)| matches!(insn, Insn::LoadFunction { .. })) {
            return None;
        }
        let described = program.functions.iter().enumerate().map(|(index, function)| {
            let (params, returns_scalar, is_global) = match &function.linkage {
                Linkage::Global { params, returns_scalar } => (&params[..], *returns_scalar, true),
                Linkage::Static if index == 0 => (&[Param::Context][..], true, false),
                Linkage::Static => (&[][..], true, false),
            };
            let prototype = self.prototype(params, returns_scalar, program.kind);
            let name = format!("function_{}", function.slots.start);
            let type_id = self.add(&name, BtfKind::Func, usize::from(is_global), prototype, &[]);
            bpf_func_info { insn_off: function.slots.start.0, type_id }
        });
        Some(described.collect())
    }

    /// The key and the value of a map whose value holds a spin lock at `offset`.
    pub(crate) fn locked_map(&mut self, def: &MapDef, offset: u32) -> (u32, u32) {
        // An array's key must be described as an integer.
        let key = if def.key_size == 4 { self.integer(4) } else { self.opaque("key", def.key_size) };
        let lock = self.opaque("bpf_spin_lock", 4);
        let member = [self.string("lock"), lock, offset.wrapping_mul(8)];
        (key, self.add("value", BtfKind::Struct, 1, def.value_size, &member))
    }

    fn prototype(&mut self, params: &[Param], returns_scalar: bool, kind: ProgramKind) -> u32 {
        let mut fields = Vec::new();
        for &param in params {
            fields.extend([self.string("parameter"), self.parameter(param, kind)]);
        }
        let result = if returns_scalar { self.integer(4) } else { VOID };
        self.add("", BtfKind::FuncProto, params.len(), result, &fields)
    }

    fn parameter(&mut self, param: Param, kind: ProgramKind) -> u32 {
        let pointee = match (param, kind) {
            (Param::Scalar, _) => return self.integer(8),
            // The kernel knows a context by its name alone.
            (Param::Context, ProgramKind::Xdp) => self.opaque("xdp_md", 4),
            (Param::Context, ProgramKind::Tc) => self.opaque("__sk_buff", 4),
            (Param::Memory(size), _) => self.opaque("memory", size),
            _ => VOID,
        };
        self.add("", BtfKind::Ptr, 0, pointee, &[])
    }

    fn integer(&mut self, size: u32) -> u32 {
        self.add("integer", BtfKind::Int, 0, size, &[size * 8])
    }

    /// A struct with no members.
    fn opaque(&mut self, name: &str, size: u32) -> u32 {
        self.add(name, BtfKind::Struct, 0, size, &[])
    }

    fn add(&mut self, name: &str, kind: BtfKind, length: usize, size_or_type: u32, rest: &[u32]) -> u32 {
        let name = self.string(name);
        self.words.extend([name, (kind as u32) << 24 | length as u32, size_or_type]);
        self.words.extend(rest);
        self.count += 1;
        self.count
    }

    fn string(&mut self, text: &str) -> u32 {
        if text.is_empty() {
            return 0;
        }
        let offset = self.strings.len() as u32;
        self.strings.extend(text.bytes().chain([0]));
        offset
    }
}
