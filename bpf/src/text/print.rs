//! Instructions and programs as text.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use crate::{
    AluOp, AtomicOp, ByteOrder, Cond, Insn, Linkage, MapDef, MapId, Operand, Param, Program, ProgramKind,
    Reg, Size, Slot, Width,
};

impl AluOp {
    /// The assignment operator, such as `+=`.
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Mov => "=",
            Self::Add => "+=",
            Self::Sub => "-=",
            Self::Mul => "*=",
            Self::Div => "/=",
            Self::SDiv => "s/=",
            Self::Mod => "%=",
            Self::SMod => "s%=",
            Self::And => "&=",
            Self::Or => "|=",
            Self::Xor => "^=",
            Self::Lsh => "<<=",
            Self::Rsh => ">>=",
            Self::Arsh => "s>>=",
        }
    }
}

impl Cond {
    /// The comparison operator, such as `s<`.
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Eq => "==",
            Self::Ne => "!=",
            Self::Gt => ">",
            Self::Ge => ">=",
            Self::Lt => "<",
            Self::Le => "<=",
            Self::SGt => "s>",
            Self::SGe => "s>=",
            Self::SLt => "s<",
            Self::SLe => "s<=",
            Self::Set => "&",
        }
    }
}

pub(super) fn swap_name(order: ByteOrder, size: Size) -> String {
    let prefix = match order {
        ByteOrder::Little => "le",
        ByteOrder::Big => "be",
        ByteOrder::Reversed => "bswap",
    };
    format!("{prefix}{}", size.bits())
}

/// The name of an atomic operation that fetches.
pub(super) fn fetch_name(op: AtomicOp, width: Width) -> &'static str {
    match (op, width) {
        (AtomicOp::Add { .. }, _) => "atomic_fetch_add",
        (AtomicOp::And { .. }, _) => "atomic_fetch_and",
        (AtomicOp::Or { .. }, _) => "atomic_fetch_or",
        (AtomicOp::Xor { .. }, _) => "atomic_fetch_xor",
        (AtomicOp::Exchange, Width::W32) => "xchg32_32",
        (AtomicOp::Exchange, Width::W64) => "xchg_64",
        (AtomicOp::CompareExchange, Width::W32) => "cmpxchg32_32",
        (AtomicOp::CompareExchange, Width::W64) => "cmpxchg_64",
    }
}

fn register(width: Width, reg: Reg) -> String {
    format!("{}{}", if width == Width::W32 { 'w' } else { 'r' }, reg.index())
}

fn operand(width: Width, operand: Operand) -> String {
    match operand {
        Operand::Reg(reg) => register(width, reg),
        // Small numbers are mostly counts and offsets, and large ones mostly masks.
        Operand::Imm(imm @ -4096..=4096) => imm.to_string(),
        Operand::Imm(imm @ 0..) => format!("{imm:#x}"),
        Operand::Imm(imm) => format!("-{:#x}", imm.unsigned_abs()),
    }
}

fn address(base: Reg, offset: i32) -> String {
    format!("{base} {} {}", if offset < 0 { '-' } else { '+' }, offset.unsigned_abs())
}

fn format_insn(insn: Insn, map_name: &dyn Fn(MapId) -> String, label: &dyn Fn(Slot) -> String) -> String {
    match insn {
        Insn::Alu { width, op, dst, src } => {
            format!("{} {} {}", register(width, dst), op.symbol(), operand(width, src))
        }
        Insn::Neg { width, dst } => format!("{0} = -{0}", register(width, dst)),
        Insn::MovSx { width, from, dst, src } => {
            format!("{} = (s{}){}", register(width, dst), from.bits(), register(width, src))
        }
        Insn::Swap { order, size, dst } => format!("{dst} = {} {dst}", swap_name(order, size)),
        Insn::LoadImm64 { dst, value } => format!("{dst} = {value:#x} ll"),
        Insn::LoadMap { dst, map } => format!("{dst} = map[{}]", map_name(map)),
        Insn::LoadMapValue { dst, map, offset } => format!("{dst} = &map[{}] + {offset}", map_name(map)),
        Insn::LoadFunction { dst, target } => format!("{dst} = &{}", label(target)),
        Insn::Load { size, signed, dst, base, offset } => {
            let sign = if signed { 's' } else { 'u' };
            format!("{dst} = *({sign}{} *)({})", size.bits(), address(base, offset.into()))
        }
        Insn::Store { size, base, offset, src } => {
            format!("*(u{} *)({}) = {}", size.bits(), address(base, offset.into()), operand(Width::W64, src))
        }
        Insn::Atomic { width, op, base, offset, src } => {
            let (place, src, name) =
                (address(base, offset.into()), register(width, src), fetch_name(op, width));
            let bits = width.bits();
            match op {
                AtomicOp::Exchange => format!("{src} = {name}({place}, {src})"),
                AtomicOp::CompareExchange => {
                    format!("{0} = {name}({place}, {0}, {src})", register(width, Reg::R0))
                }
                _ if op.fetches() => format!("{src} = {name}((u{bits} *)({place}), {src})"),
                _ => format!("lock *(u{bits} *)({place}) {} {src}", op.alu_op().symbol()),
            }
        }
        Insn::LoadPacket { size, index, offset } => {
            let place = index.map_or_else(|| offset.to_string(), |index| address(index, offset));
            format!("r0 = *(u{} *)skb[{place}]", size.bits())
        }
        Insn::Jump { target, long } => format!("{} {}", if long { "gotol" } else { "goto" }, label(target)),
        Insn::Branch { width, cond, left, right, target } => {
            let (left, right) = (register(width, left), operand(width, right));
            format!("if {left} {} {right} goto {}", cond.symbol(), label(target))
        }
        Insn::Call { target } => format!("call {}", label(target)),
        Insn::CallHelper { helper } => format!("call {helper}"),
        Insn::Exit => "exit".to_owned(),
        Insn::Unknown { bits } => format!(".slot {bits:#018x}"),
    }
}

fn absolute(slot: Slot) -> String {
    format!("@{slot}")
}

/// On its own, an instruction names maps by index and targets by slot: `r1 = map[0]`, `goto @12`.
impl Display for Insn {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(&format_insn(*self, &|map| map.to_string(), &absolute))
    }
}

impl Program {
    /// `insn` for a listing, with the names of this program's maps and functions.
    pub fn describe(&self, insn: Insn) -> String {
        let label = |target| match self.function_at(target) {
            function
                if function.slots.start == target
                    && !matches!(insn, Insn::Jump { .. } | Insn::Branch { .. }) =>
            {
                function.name.clone()
            }
            _ => absolute(target),
        };
        format_insn(insn, &|map| self.map_name(map), &label)
    }

    fn map_name(&self, map: MapId) -> String {
        self.maps.get(map.index()).map_or_else(|| map.to_string(), |def| def.name.clone())
    }
}

fn map_shape(def: &MapDef) -> String {
    let MapDef { kind, key_size, value_size, max_entries, flags, .. } = def;
    let mut words = vec![format!("{kind} key={key_size} value={value_size} entries={max_entries}")];
    words.extend((*flags != 0).then(|| format!("flags={flags:#x}")));
    words.extend(def.spin_lock.map(|offset| format!("lock={offset}")));
    words.extend(def.timer.map(|offset| format!("timer={offset}")));
    words.extend(def.inner.as_ref().map(|inner| format!("inner=({})", map_shape(inner))));
    let values = Vec::from_iter(def.values.iter().map(|(key, name)| format!("{key}={name}")));
    words.extend((!values.is_empty()).then(|| format!("values=({})", values.join(" "))));
    words.extend(def.pinned.then(|| "pinned".to_owned()));
    words.join(" ")
}

fn write_map(f: &mut Formatter<'_>, def: &MapDef) -> fmt::Result {
    let Some(data) = &def.data else { return writeln!(f, ".map {} {}", def.name, map_shape(def)) };
    let directive = if def.is_read_only() { ".rodata" } else { ".data" };
    let line = format!("{directive} {} size={} {}", def.name, def.value_size, hex::encode(data));
    writeln!(f, "{}", line.trim_end())
}

fn write_linkage(f: &mut Formatter<'_>, name: &str, linkage: &Linkage) -> fmt::Result {
    let Linkage::Global { params, returns_scalar } = linkage else { return Ok(()) };
    write!(f, ".global {name}")?;
    for param in params {
        match param {
            Param::Scalar => write!(f, " scalar")?,
            Param::Context => write!(f, " context")?,
            Param::Memory(size) => write!(f, " memory={size}")?,
            Param::Other => write!(f, " other")?,
        }
    }
    writeln!(f, "{}", if *returns_scalar { "" } else { " void" })
}

/// The text that parses back to the same code, maps and functions.
impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.kind == ProgramKind::Tc {
            writeln!(f, ".kind tc")?;
        }
        if !self.section.is_empty() {
            writeln!(f, ".section {}", self.section)?;
        }
        for def in &self.maps {
            write_map(f, def)?;
        }
        self.write_code(f)?;
        for callee in self.tail_callees.iter().filter(|callee| callee.name != self.name) {
            writeln!(f, ".program {}", callee.name)?;
            callee.write_code(f)?;
        }
        Ok(())
    }
}

impl Program {
    fn write_code(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let targets = self.code.iter().filter_map(|(_, insn)| insn.target());
        let mut labels: BTreeMap<Slot, String> = targets
            .filter(|&slot| self.code.get(slot).is_some())
            .map(|slot| (slot, format!("L{slot}")))
            .collect();
        for function in &self.functions {
            write_linkage(f, &function.name, &function.linkage)?;
            labels.insert(function.slots.start, function.name.clone());
        }
        let label = |slot| labels.get(&slot).cloned().unwrap_or_else(|| absolute(slot));
        for (slot, insn) in self.code.iter() {
            if let Some(label) = labels.get(&slot) {
                writeln!(f, "{label}:")?;
            }
            writeln!(f, "    {}", format_insn(insn, &|map| self.map_name(map), &label))?;
        }
        Ok(())
    }
}
