//! The BTF that goes between a loader and the kernel.
//!
//! Types matter to the verifier in few places: the signatures of functions, and a spin lock or a timer in a
//! map value. A program may have been rewritten or generated, so these are described afresh.

use std::collections::BTreeMap;

use xdpfit_world::Declaration;

use super::Result;
use super::btf::{self, Btf, Builder, DataTypes, TypeId};
use crate::{Helper, Insn, Linkage, MapDef, Program};

/// The least BTF that makes the kernel treat a program or a map as it would treat its object.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelBtf {
    /// The table, for `BPF_BTF_LOAD`.
    pub bytes: Vec<u8>,
    /// The types of a program's functions in their order, or of a map's key and value.
    pub types: Vec<u32>,
}

impl KernelBtf {
    /// Describes every function of `program`, unless the kernel needs no description.
    pub fn of_functions(program: &Program) -> Option<Self> {
        let has_global = program.functions.iter().any(|function| function.linkage != Linkage::Static);
        let needs_types = |(_, insn)| {
            matches!(insn, Insn::LoadFunction { .. } | Insn::CallHelper { helper: Helper::TAIL_CALL })
        };
        if !has_global && !program.code.iter().any(needs_types) {
            return None;
        }
        let mut builder = Builder::new();
        let mut types = vec![builder.entry_function("entry", program.kind).0];
        for function in program.functions.iter().skip(1) {
            let name = format!("function_{}", function.slots.start);
            types.push(builder.function(&name, &function.linkage, program.kind).0);
        }
        Some(Self { bytes: builder.to_bytes(), types })
    }

    /// Describes the key and the value of a map, unless the kernel needs no description.
    pub fn of_map(def: &MapDef) -> Option<Self> {
        def.spin_lock.or(def.timer)?;
        let mut builder = Builder::new();
        let types = vec![builder.bytes(def.key_size).0, builder.value(def).0];
        Some(Self { bytes: builder.to_bytes(), types })
    }

    /// The types of a map's key and value, from the BTF that the kernel keeps with it and their numbers there.
    pub fn declaration(bytes: &[u8], key: u32, value: u32) -> Declaration {
        let mut declaration = Declaration::default();
        if let Ok(btf) = Btf::parse(bytes) {
            let types = DataTypes::new(&btf);
            let value = types.get(TypeId(value)).or_else(|| types.of_section(TypeId(value)));
            (declaration.key, declaration.value) =
                (types.get(TypeId(key)).map(Into::into), value.map(Into::into));
        }
        declaration
    }

    /// The number of each [kernel function](Helper::is_kernel_function) that a kernel has, from the BTF that
    /// it shows in `/sys/kernel/btf/vmlinux`.
    pub fn function_numbers(vmlinux: &[u8]) -> Result<BTreeMap<Helper, u32>> {
        let wanted = Helper::DESCRIBED.iter().filter(|helper| helper.is_kernel_function());
        let wanted = BTreeMap::from_iter(wanted.map(|&helper| (helper.to_string(), helper)));
        let btf = Btf::parse(vmlinux)?;
        Ok(btf.named(btf::FUNCTION).filter_map(|(name, id)| Some((*wanted.get(&*name)?, id.0))).collect())
    }
}
