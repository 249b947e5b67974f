//! Reading one instruction, by recursive descent.

use super::cursor::Cursor;
use super::print::{fetch_name, swap_name};
use crate::{AluOp, AtomicOp, ByteOrder, Cond, Helper, Insn, MapDef, MapId, Operand, Reg, Size, Slot, Width};

type Parsed<T> = Result<T, String>;

/// Reads the instruction for `slot`. If its target is a label, that is returned for the caller to fill in.
pub(super) fn parse<'a>(
    cursor: &mut Cursor<'a>,
    slot: Slot,
    maps: &[MapDef],
) -> Parsed<(Insn, Option<&'a str>)> {
    let mut parser = Parser { cursor, slot, maps, label: None };
    Ok((parser.instruction()?, parser.label))
}

struct Parser<'p, 'a> {
    cursor: &'p mut Cursor<'a>,
    slot: Slot,
    maps: &'p [MapDef],
    label: Option<&'a str>,
}

impl Parser<'_, '_> {
    fn instruction(&mut self) -> Parsed<Insn> {
        if let Some((width, dst)) = self.any_register() {
            self.assignment(width, dst)
        } else if self.cursor.eat("*") {
            let size = self.unsigned_cast()?;
            let (base, offset) = self.address()?;
            self.cursor.expect("=")?;
            let src = match self.any_register() {
                Some((_, src)) => Operand::Reg(src),
                None => Operand::Imm(self.immediate(if size == Size::Double {
                    Width::W64
                } else {
                    Width::W32
                })?),
            };
            Ok(Insn::Store { size, base, offset, src })
        } else if self.cursor.keyword("if") {
            let (width, left) = self.any_register().ok_or_else(|| self.cursor.expected("a register"))?;
            let cond = self
                .cursor
                .operator(&Cond::ALL, Cond::symbol)
                .ok_or_else(|| self.cursor.expected("a comparison"))?;
            let right = self.operand(width)?;
            self.cursor.one_of([("goto", ())], "`goto`")?;
            Ok(Insn::Branch { width, cond, left, right, target: self.target()? })
        } else if self.cursor.keyword("goto") {
            Ok(Insn::Jump { target: self.target()?, long: false })
        } else if self.cursor.keyword("gotol") {
            Ok(Insn::Jump { target: self.target()?, long: true })
        } else if self.cursor.keyword("call") {
            self.call()
        } else if self.cursor.keyword("lock") {
            self.lock()
        } else if self.cursor.keyword("exit") {
            Ok(Insn::Exit)
        } else if self.cursor.keyword(".slot") {
            Ok(Insn::Unknown { bits: self.cursor.number()? })
        } else {
            Err(self.cursor.expected("an instruction"))
        }
    }

    fn call(&mut self) -> Parsed<Insn> {
        let word = self.cursor.peek_word().to_ascii_lowercase();
        if word.starts_with(|c: char| c.is_ascii_digit()) {
            return Ok(Insn::CallHelper { helper: Helper(self.cursor.number()?) });
        }
        match Helper::from_name(&word) {
            Some(helper) if word.starts_with("bpf_") && self.cursor.keyword(&word) => {
                Ok(Insn::CallHelper { helper })
            }
            _ => Ok(Insn::Call { target: self.target()? }),
        }
    }

    fn lock(&mut self) -> Parsed<Insn> {
        self.cursor.expect("*")?;
        let size = self.unsigned_cast()?;
        let width = [Width::W32, Width::W64].into_iter().find(|width| width.size() == size);
        let width = width.ok_or("an atomic operation takes `u32` or `u64`")?;
        let (base, offset) = self.address()?;
        let plain: Vec<_> = AtomicOp::ALL.into_iter().filter(|op| !op.fetches()).collect();
        let op = self.cursor.operator(&plain, |op| op.alu_op().symbol());
        let op = op.ok_or_else(|| self.cursor.expected("`+=`, `&=`, `|=` or `^=`"))?;
        let (_, src) = self.any_register().ok_or_else(|| self.cursor.expected("a register"))?;
        Ok(Insn::Atomic { width, op, base, offset, src })
    }

    /// Everything that starts with its destination register.
    fn assignment(&mut self, width: Width, dst: Reg) -> Parsed<Insn> {
        let op = self
            .cursor
            .operator(&AluOp::ALL, AluOp::symbol)
            .ok_or_else(|| self.cursor.expected("an operator"))?;
        if op == AluOp::Mov
            && let Some(insn) = self.special_move(width, dst)?
        {
            return Ok(insn);
        }
        Ok(Insn::Alu { width, op, dst, src: self.operand(width)? })
    }

    /// What follows `dst =`, unless that is a plain operand.
    fn special_move(&mut self, width: Width, dst: Reg) -> Parsed<Option<Insn>> {
        if self.cursor.at_number() {
            let mut ahead = *self.cursor;
            let value: i128 = ahead.number()?;
            if width == Width::W32 || !ahead.keyword("ll") {
                return Ok(None);
            }
            *self.cursor = ahead;
            return Ok(Some(Insn::LoadImm64 { dst, value: value as u64 }));
        }
        let insn = if self.cursor.eat("*") {
            self.load(dst)?
        } else if self.cursor.eat("-") {
            self.this_register(width, dst)?;
            Insn::Neg { width, dst }
        } else if self.cursor.eat("(") {
            let (from, signed) = self.integer_type()?;
            if !signed || from >= width.size() {
                return Err("a cast must be signed, and narrower than the register".to_owned());
            }
            self.cursor.expect(")")?;
            Insn::MovSx { width, from, dst, src: self.register(width)? }
        } else if self.cursor.keyword("map") {
            Insn::LoadMap { dst, map: self.map()? }
        } else if self.cursor.eat("&") {
            if self.cursor.keyword("map") {
                Insn::LoadMapValue { dst, map: self.map()?, offset: self.offset()? }
            } else {
                Insn::LoadFunction { dst, target: self.target()? }
            }
        } else if let Some((order, size)) = self.swap() {
            self.this_register(width, dst)?;
            Insn::Swap { order, size, dst }
        } else if let Some(op) =
            AtomicOp::ALL.into_iter().find(|&op| op.fetches() && self.cursor.keyword(fetch_name(op, width)))
        {
            self.fetch(width, op, dst)?
        } else {
            return Ok(None);
        };
        Ok(Some(insn))
    }

    fn swap(&mut self) -> Option<(ByteOrder, Size)> {
        let orders = [ByteOrder::Little, ByteOrder::Big, ByteOrder::Reversed].into_iter();
        let mut forms =
            orders.flat_map(|order| [Size::Half, Size::Word, Size::Double].map(|size| (order, size)));
        forms.find(|&(order, size)| self.cursor.keyword(&swap_name(order, size)))
    }

    fn load(&mut self, dst: Reg) -> Parsed<Insn> {
        let (size, signed) = self.cast()?;
        if signed && size == Size::Double {
            return Err("a 64-bit load has no sign to extend".to_owned());
        }
        if !self.cursor.keyword("skb") {
            let (base, offset) = self.address()?;
            return Ok(Insn::Load { size, signed, dst, base, offset });
        }
        if dst != Reg::R0 || signed || size == Size::Double {
            return Err("`skb[...]` loads `u8`, `u16` or `u32` into r0".to_owned());
        }
        self.cursor.expect("[")?;
        let index = self.any_register().map(|(_, index)| index);
        let offset = self.offset()?;
        self.cursor.expect("]")?;
        Ok(Insn::LoadPacket { size, index, offset })
    }

    /// The arguments of an atomic operation whose result goes to `dst`.
    fn fetch(&mut self, width: Width, op: AtomicOp, dst: Reg) -> Parsed<Insn> {
        self.cursor.expect("(")?;
        let (base, offset) = if op.alu_op() == AluOp::Mov {
            (self.register(Width::W64)?, self.offset()?)
        } else if self.unsigned_cast()? == width.size() {
            self.address()?
        } else {
            return Err(format!("this register needs a `u{}` operation", width.bits()));
        };
        self.cursor.expect(",")?;
        self.this_register(width, dst)?;
        let mut src = dst;
        if op == AtomicOp::CompareExchange {
            if dst != Reg::R0 {
                return Err("compare-exchange compares with r0, and leaves its result there".to_owned());
            }
            self.cursor.expect(",")?;
            src = self.register(width)?;
        }
        self.cursor.expect(")")?;
        Ok(Insn::Atomic { width, op, base, offset, src })
    }

    fn any_register(&mut self) -> Option<(Width, Reg)> {
        let word = self.cursor.peek_word();
        let (width, number) = match word.split_at_checked(1)? {
            ("r" | "R", number) => (Width::W64, number),
            ("w" | "W", number) => (Width::W32, number),
            _ => return None,
        };
        let reg = Reg::new(number.parse().ok()?)?;
        self.cursor.keyword(word).then_some((width, reg))
    }

    fn register(&mut self, width: Width) -> Parsed<Reg> {
        let start = *self.cursor;
        let reg = self.any_register().filter(|&(found, _)| found == width);
        reg.map(|(_, reg)| reg).ok_or_else(|| start.expected(&format!("a {}-bit register", width.bits())))
    }

    fn this_register(&mut self, width: Width, dst: Reg) -> Parsed<()> {
        if self.register(width)? == dst {
            Ok(())
        } else {
            Err("this instruction works in place, on one register".to_owned())
        }
    }

    fn operand(&mut self, width: Width) -> Parsed<Operand> {
        if self.cursor.at_number() {
            self.immediate(width).map(Operand::Imm)
        } else {
            self.register(width).map(Operand::Reg)
        }
    }

    /// A constant that the 32-bit field gives back at this width: `0xffffffff` is −1 only in 32 bits.
    fn immediate(&mut self, width: Width) -> Parsed<i32> {
        let value: i128 = self.cursor.number()?;
        let imm = value as i32;
        if value == i128::from(imm) || value == i128::from(width.size().truncate(imm as u64)) {
            return Ok(imm);
        }
        Err(format!("{value} does not fit a sign-extended 32-bit immediate; load it with `rN = {value} ll`"))
    }

    fn integer_type(&mut self) -> Parsed<(Size, bool)> {
        let mut types = Size::ALL.into_iter().flat_map(|size| [(size, false), (size, true)]);
        let found = types.find(|&(size, signed)| {
            self.cursor.keyword(&format!("{}{}", if signed { 's' } else { 'u' }, size.bits()))
        });
        found.ok_or_else(|| self.cursor.expected("a type such as `u32`"))
    }

    /// `(u32 *)`
    fn cast(&mut self) -> Parsed<(Size, bool)> {
        self.cursor.expect("(")?;
        let integer = self.integer_type()?;
        self.cursor.expect("*")?;
        self.cursor.expect(")")?;
        Ok(integer)
    }

    fn unsigned_cast(&mut self) -> Parsed<Size> {
        match self.cast()? {
            (size, false) => Ok(size),
            (_, true) => Err("only a load can be signed".to_owned()),
        }
    }

    /// `(r1 + 8)`
    fn address(&mut self) -> Parsed<(Reg, i16)> {
        self.cursor.expect("(")?;
        let address = (self.register(Width::W64)?, self.offset()?);
        self.cursor.expect(")")?;
        Ok(address)
    }

    /// `+ 8`, `- 8`, `+ -8` or nothing.
    fn offset<T: TryFrom<i128> + Default>(&mut self) -> Parsed<T> {
        if self.cursor.eat("+") || self.cursor.at_number() { self.cursor.number() } else { Ok(T::default()) }
    }

    /// `[name]` or `[index]`
    fn map(&mut self) -> Parsed<MapId> {
        self.cursor.expect("[")?;
        let index = if self.cursor.at_number() {
            self.cursor.number()?
        } else {
            let name = self.cursor.name()?;
            let index = self.maps.iter().position(|def| def.name == name);
            index.ok_or_else(|| format!("no map `{name}` is declared above"))? as u32
        };
        self.cursor.expect("]")?;
        Ok(MapId(index))
    }

    /// A label, `@slot`, or a distance from the next slot such as `+2` or `pc-5`.
    fn target(&mut self) -> Parsed<Slot> {
        if self.cursor.eat("@") {
            Ok(Slot(self.cursor.number()?))
        } else if self.cursor.keyword("pc") || self.cursor.at_number() {
            Ok(self.slot.jump_by(self.cursor.number()?))
        } else {
            self.label = Some(self.cursor.name()?);
            Ok(self.slot)
        }
    }
}
