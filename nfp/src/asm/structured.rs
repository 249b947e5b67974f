//! `.if`, `.while` and `.repeat`, and the instructions that test their conditions.
//!
//! A condition becomes branches directly, so `&&` and `||` stop early. Values inside it that need a
//! register get a symbol of their own, which is allocated like any other.

use super::builder::{Builder, Construct, Open};
use super::diagnostic::Outcome;
use super::expr::{self, Expr};
use super::lexer::{Line, Token, directive, expect_end};
use super::program::Class;
use super::statement::{Clause, Statement};
use crate::ImmedKind;

/// The tokens of one operand of a generated instruction.
type Operand = Vec<Token>;

impl Builder<'_, '_> {
    /// Lowers the directive `name`, which is an error unless it is one of structured code.
    pub(super) fn structured(
        &mut self,
        keyword: &Token,
        name: &str,
        operands: &[Token],
        follow: &mut &[Line],
    ) -> Outcome<()> {
        let (name, unsigned) = name.strip_suffix("_unsigned").map_or((name, false), |name| (name, true));
        let mut code = Generator { builder: self, keyword, unsigned };
        let construct = match name {
            "if" => {
                if let Some(target) = code.take_lone_branch(follow)? {
                    return code.test(operands, true, &target);
                }
                let (next, end) = (code.new_label(), code.new_label());
                code.test(operands, false, &reference(&next))?;
                Construct::If { next: Some(next), end }
            }
            "elif" | "else" => return code.next_branch(operands, name == "else"),
            "while" => {
                let (top, end) = (code.new_label(), code.new_label());
                code.builder.define_label(&top)?;
                code.test(operands, false, &reference(&end))?;
                Construct::While { top, end }
            }
            "repeat" => {
                expect_end(operands)?;
                let (top, test, end) = (code.new_label(), code.new_label(), code.new_label());
                code.builder.define_label(&top)?;
                Construct::Repeat { top, test, end }
            }
            "endif" | "endw" | "until" => return code.finish(name, operands),
            "break" | "continue" => {
                let target = code.loop_exit(keyword)?;
                return match directive(operands, ".") {
                    Some((name, condition)) if name == "if" || name == "if_unsigned" => {
                        Generator { unsigned: name != "if", ..code }.test(condition, true, &target)
                    }
                    _ => expect_end(operands).and_then(|()| code.emit("br", [target])),
                };
            }
            _ => return Err(keyword.error(format!("there is no directive `.{}`", keyword.text))),
        };
        self.open.push((keyword.clone(), Open::Construct(construct)));
        Ok(())
    }
}

fn reference(label: &Token) -> Operand {
    vec![label.clone(), label.replaced_by("#")]
}

/// The operators whose result is 1 or 0.
const TESTS: [&str; 9] = ["!", "&&", "||", "==", "!=", "<", "<=", ">", ">="];

/// Makes the instructions for one directive.
struct Generator<'g, 'a, 'b> {
    builder: &'g mut Builder<'a, 'b>,
    keyword: &'g Token,
    unsigned: bool,
}

impl Generator<'_, '_, '_> {
    fn next_branch(&mut self, operands: &[Token], is_else: bool) -> Outcome<()> {
        let (opener, Open::Construct(Construct::If { next: Some(start), end })) =
            self.builder.close(self.keyword, "endif")?
        else {
            return Err(self.keyword.error("nothing but `.endif` can follow `.else`"));
        };
        self.jump_if_reachable(&end)?;
        self.builder.define_label(&start)?;
        let next = (!is_else).then(|| self.new_label());
        match &next {
            Some(next) => self.test(operands, false, &reference(next))?,
            None => expect_end(operands)?,
        }
        self.builder.open.push((opener, Open::Construct(Construct::If { next, end })));
        Ok(())
    }

    fn finish(&mut self, closer: &str, operands: &[Token]) -> Outcome<()> {
        let (_, Open::Construct(construct)) = self.builder.close(self.keyword, closer)? else {
            return Ok(());
        };
        let end = match construct {
            Construct::If { next, end } => {
                expect_end(operands)?;
                next.map_or(Ok(()), |next| self.builder.define_label(&next))?;
                end
            }
            Construct::While { top, end } => {
                expect_end(operands)?;
                self.jump_if_reachable(&top)?;
                end
            }
            Construct::Repeat { top, test, end } => {
                self.builder.define_label(&test)?;
                self.test(operands, false, &reference(&top))?;
                end
            }
        };
        self.builder.define_label(&end)
    }

    /// Where `.break` or `.continue` goes.
    fn loop_exit(&self, keyword: &Token) -> Outcome<Operand> {
        let label = self.builder.open.iter().rev().find_map(|(_, open)| match open {
            Open::Construct(
                Construct::While { top: again, end } | Construct::Repeat { test: again, end, .. },
            ) => Some(if keyword.is("break") { end } else { again }),
            _ => None,
        });
        label
            .map(reference)
            .ok_or_else(|| keyword.error(format!("this `.{}` is not in a loop", keyword.text)))
    }

    /// If the body of an `.if` only branches, takes it and the `.endif`, so that the test can branch instead.
    fn take_lone_branch(&mut self, follow: &mut &[Line]) -> Outcome<Option<Operand>> {
        let [body, closer, rest @ ..] = *follow else { return Ok(None) };
        let target = match &body[..] {
            _ if !matches!(&closer[..], [dot, name] if dot.is(".") && name.is("endif")) => return Ok(None),
            [dot, name] if dot.is(".") && (name.is("break") || name.is("continue")) => {
                self.loop_exit(name)?
            }
            [br, open, _, hash, close] if br.is("br") && open.is("[") && hash.is("#") && close.is("]") => {
                self.builder.bind(&body[2..4])
            }
            _ => return Ok(None),
        };
        *follow = rest;
        Ok(Some(target))
    }

    /// Branches to `label`, unless the statements so far end by going elsewhere.
    fn jump_if_reachable(&mut self, label: &Token) -> Outcome<()> {
        let statements = &self.builder.program.statements;
        let leaves = |(slots, statement): (usize, &Statement)| {
            let defer = statement.option("defer").and_then(|defer| defer.arguments.first());
            let defer = defer
                .map_or(Some(0), |count| expr::evaluate(count, statement.place, &expr::not_constant).ok());
            // A branch to a helper or a subroutine comes back, but only to a label.
            matches!(&*statement.instruction.name, "br" | "rtn") && defer == Some(slots as i64)
        };
        let since_label = &statements[self.builder.labelled..];
        if since_label.iter().rev().take(4).enumerate().any(leaves) {
            Ok(())
        } else {
            self.emit("br", [reference(label)])
        }
    }

    /// The value of an expression that names no register.
    fn constant(&self, expr: &Expr) -> Option<i64> {
        expr.word_value(self.unsigned)
    }

    /// A name that no source can spell.
    fn new_label(&mut self) -> Token {
        self.builder.generated_labels += 1;
        self.keyword.replaced_by(&format!("label {}", self.builder.generated_labels))
    }

    fn new_register(&mut self) -> Outcome<Operand> {
        let name = self.keyword.replaced_by("a temporary of this condition");
        let symbol = Some(self.builder.add_symbol(&name, Class::Gpr)?);
        Ok(vec![Token { symbol, ..name }])
    }

    fn text(&self, text: &str) -> Operand {
        vec![self.keyword.replaced_by(text)]
    }

    fn number(&self, value: impl Into<i64>) -> Operand {
        self.text(&value.into().to_string())
    }

    fn shift(&self, direction: &str, amount: &str) -> Operand {
        [self.text(direction), self.text(amount)].concat()
    }

    fn emit(&mut self, name: &str, arguments: impl Into<Vec<Operand>>) -> Outcome<()> {
        let place = self.keyword.place;
        let instruction = Clause { name: name.to_owned(), arguments: arguments.into(), place };
        self.builder.push(Statement { instruction, options: Vec::new(), place, flexible: None })
    }

    /// Emits `alu`, or with a shift `alu_shf`, first copying the right operand if the two cannot be read together.
    fn combine(
        &mut self,
        dest: Operand,
        left: Operand,
        op: &str,
        mut right: Operand,
        shift: Option<Operand>,
    ) -> Outcome<()> {
        let number = self.builder.flexible_count;
        self.builder.flexible_count += 1;
        let must_copy = self.builder.copies.contains(&number);
        if must_copy {
            let copy = self.new_register()?;
            self.emit("alu", [copy.clone(), self.text("--"), self.text("B"), right])?;
            right = copy;
        }
        let name = if shift.is_some() { "alu_shf" } else { "alu" };
        self.emit(name, [dest, left, self.text(op), right].into_iter().chain(shift).collect::<Vec<_>>())?;
        if let Some(statement) = self.builder.program.statements.last_mut() {
            statement.flexible = (!must_copy).then_some(number);
        }
        Ok(())
    }

    /// Branches to `target` if the condition is `wanted`, and falls through otherwise.
    fn test(&mut self, condition: &[Token], wanted: bool, target: &Operand) -> Outcome<()> {
        self.branch(&expr::parse(condition, self.keyword.place)?, wanted, target)
    }

    fn branch(&mut self, condition: &Expr, wanted: bool, target: &Operand) -> Outcome<()> {
        if let Some(value) = self.constant(condition).filter(|&value| u32::try_from(value).is_ok()) {
            return if (value != 0) == wanted { self.emit("br", [target.clone()]) } else { Ok(()) };
        }
        let pick = |if_true: &'static str, if_false: &'static str| if wanted { if_true } else { if_false };
        match condition {
            Expr::Unary(operator, operand) if operator.is("!") => self.branch(operand, !wanted, target),
            // Either side alone decides an `||` that is to be true, or an `&&` that is to be false.
            Expr::Binary(left, operator, right) if operator.is(pick("||", "&&")) => {
                self.branch(left, wanted, target)?;
                self.branch(right, wanted, target)
            }
            Expr::Binary(left, operator, right) if operator.is(pick("&&", "||")) => {
                let decided = self.new_label();
                self.branch(left, !wanted, &reference(&decided))?;
                self.branch(right, wanted, target)?;
                self.builder.define_label(&decided)
            }
            Expr::Binary(left, operator, right) if operator.is("==") || operator.is("!=") => {
                let (left, right) = if self.constant(left).is_some() { (right, left) } else { (left, right) };
                self.branch_on_equality(left, right, operator.is("==") == wanted, target)
            }
            Expr::Binary(left, operator, right)
                if ["<", "<=", ">", ">="].iter().any(|text| operator.is(text)) =>
            {
                // The carry only tells < from >=, so the other two exchange their operands.
                let exchanges = operator.is(">") || operator.is("<=");
                let (left, right) = if exchanges { (right, left) } else { (left, right) };
                let (left, right) = (self.value(left)?, self.value(right)?);
                self.combine(self.text("--"), left, "-", right, None)?;
                let name = match (self.unsigned, (operator.is("<") || operator.is(">")) == wanted) {
                    (true, true) => "bcc",
                    (true, false) => "bcs",
                    (false, true) => "blt",
                    (false, false) => "bge",
                };
                self.emit(name, [target.clone()])
            }
            _ => self.branch_on_equality(condition, &Expr::Number(0), !wanted, target),
        }
    }

    fn branch_on_equality(
        &mut self,
        left: &Expr,
        right: &Expr,
        equal: bool,
        target: &Operand,
    ) -> Outcome<()> {
        match (self.field(left)?, self.constant(right)) {
            (Some((register, 8, byte)), Some(value @ 0..=255)) => {
                let arguments =
                    [self.value(register)?, self.number(byte), self.number(value), target.clone()];
                return self.emit(if equal { "br=byte" } else { "br!=byte" }, arguments);
            }
            (Some((register, 1, bit)), Some(value @ 0..=1)) => {
                let arguments = [self.value(register)?, self.number(bit), target.clone()];
                return self.emit(if equal == (value == 1) { "br_bset" } else { "br_bclr" }, arguments);
            }
            (_, Some(0)) => self.compute(left, self.text("--"))?,
            _ => {
                let (left, right) = (self.value(left)?, self.value(right)?);
                self.combine(self.text("--"), left, "-", right, None)?;
            }
        }
        self.emit(if equal { "beq" } else { "bne" }, [target.clone()])
    }

    /// For `bit(register, n)` and `byte(register, n)`: the register, the field's width, and n.
    fn field<'e, 't>(&self, expr: &'e Expr<'t>) -> Outcome<Option<(&'e Expr<'t>, u8, u8)>> {
        let Expr::Call(function, arguments) = expr else { return Ok(None) };
        let width: u8 = if function.is("bit") { 1 } else { 8 };
        match &arguments[..] {
            [register, number] if function.is("bit") || function.is("byte") => {
                let number = u8::try_from(number.value(&expr::not_constant)?)
                    .ok()
                    .filter(|&number| number < 32 / width);
                let number =
                    number.ok_or_else(|| function.error(format!("a word has no such {}", function.text)))?;
                Ok(Some((register, width, number)))
            }
            _ => Err(function.error("a condition can call only `bit(register, n)` and `byte(register, n)`")),
        }
    }

    /// An operand that holds the expression's value.
    fn value(&mut self, expr: &Expr) -> Outcome<Operand> {
        match (expr, self.constant(expr)) {
            (_, Some(value @ 0..=255)) => Ok(self.number(value)),
            // Shifts and bit tests reach only the first 8 words of local memory.
            (Expr::Name(far @ [star, _, _, index @ .., _]), _)
                if star.is("*")
                    && expr::evaluate(index, star.place, &expr::not_constant).is_ok_and(|word| word >= 8) =>
            {
                let copy = self.new_register()?;
                self.emit("alu", [copy.clone(), self.text("--"), self.text("B"), far.to_vec()])?;
                Ok(copy)
            }
            (Expr::Name(register), _) => Ok(register.to_vec()),
            (_, Some(value)) => {
                let value = super::operand::as_word(value)
                    .ok_or_else(|| self.keyword.error(format!("{value} does not fit 32 bits")))?;
                let register = self.new_register()?;
                if ImmedKind::loading(value).is_some() {
                    self.emit("immed", [register.clone(), self.number(value)])?;
                } else {
                    self.emit("immed", [register.clone(), self.number(value & 0xffff)])?;
                    self.emit("immed_w1", [register.clone(), self.number(value >> 16)])?;
                }
                Ok(register)
            }
            _ => {
                let register = self.new_register()?;
                self.compute(expr, register.clone())?;
                Ok(register)
            }
        }
    }

    /// Puts the expression's value in `dest`, with an instruction that sets Z from it.
    fn compute(&mut self, expr: &Expr, dest: Operand) -> Outcome<()> {
        if self.constant(expr).is_some() {
            let source = self.value(expr)?;
            return self.emit("alu", [dest, self.text("--"), self.text("B"), source]);
        }
        if let Some((register, width, number)) = self.field(expr)? {
            let (source, shift) = (self.value(register)?, self.shift(">>", &(width * number).to_string()));
            return self.combine(dest, self.number((1 << width) - 1), "AND", source, Some(shift));
        }
        match expr {
            Expr::Unary(operator, _) | Expr::Binary(_, operator, _)
                if TESTS.iter().any(|test| operator.is(test)) =>
            {
                let (truth, decided) = (self.new_register()?, self.new_label());
                self.emit("immed", [truth.clone(), self.number(0)])?;
                self.branch(expr, false, &reference(&decided))?;
                self.emit("immed", [truth.clone(), self.number(1)])?;
                self.builder.define_label(&decided)?;
                self.emit("alu", [dest, self.text("--"), self.text("B"), truth])
            }
            Expr::Unary(operator, operand) => {
                let operand = self.value(operand)?;
                let (left, op) = if operator.is("~") { ("--", "~B") } else { ("0", &*operator.text) };
                self.emit("alu", [dest, self.text(left), self.text(op), operand])
            }
            Expr::Binary(left, operator, right) if operator.is("<<") || operator.is(">>") => {
                let source = self.value(left)?;
                let amount = match self.constant(right) {
                    Some(amount) => amount.to_string(),
                    None => {
                        // Through a register of its own, so that nothing keeps the amount out of bank A.
                        let (amount, copy) = (self.value(right)?, self.new_register()?);
                        self.emit("alu", [copy.clone(), self.text("--"), self.text("B"), amount])?;
                        self.emit("alu", [self.text("--"), copy, self.text("OR"), self.number(0)])?;
                        "indirect".to_owned()
                    }
                };
                self.emit(
                    "alu_shf",
                    [dest, self.text("--"), self.text("B"), source, self.shift(&operator.text, &amount)],
                )
            }
            Expr::Binary(left, operator, right)
                if ["+", "-", "&", "|", "^"].iter().any(|text| operator.is(text)) =>
            {
                let op = match &*operator.text {
                    "&" => "AND",
                    "|" => "OR",
                    "^" => "XOR",
                    arithmetic => arithmetic,
                };
                // AND and OR can shift one operand on the way.
                let fused =
                    [(left, right), (right, left)].into_iter().find_map(
                        |(plain, shifted)| match &**shifted {
                            Expr::Binary(source, direction, amount)
                                if matches!(op, "AND" | "OR") && self.constant(shifted).is_none() =>
                            {
                                let amount = self
                                    .constant(amount)
                                    .filter(|_| direction.is("<<") || direction.is(">>"))?;
                                Some((plain, source, Some(self.shift(&direction.text, &amount.to_string()))))
                            }
                            _ => None,
                        },
                    );
                let (left, right, shift) = fused.unwrap_or((left, right, None));
                let (left, right) = (self.value(left)?, self.value(right)?);
                self.combine(dest, left, op, right, shift)
            }
            Expr::Binary(_, operator, _) | Expr::Choice(operator, _) => {
                // An expression of constants alone gets here only if it has no value, and then says why.
                expr.value(&|_| Ok(1))?;
                Err(operator.error(format!("`{}` cannot be applied to a register here", operator.text)))
            }
            _ => {
                let source = self.value(expr)?;
                self.emit("alu", [dest, self.text("--"), self.text("B"), source])
            }
        }
    }
}
