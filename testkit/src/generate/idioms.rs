//! The longer sequences for which the optimizers have a pass, and near misses of them.

use super::Generator;
use super::frame::low;

impl Generator {
    pub(super) fn checksum_fold(&mut self) -> Option<()> {
        let [sum, high] = self.distinct_scalars();
        emit!(self, "{} &= {}", low(sum), self.pick(&[-1, -1, 0x3_ffff]));
        let [sum, high] =
            if self.rng.bool() { [sum, high].map(low) } else { [sum, high].map(|reg| reg.to_string()) };
        for _ in 0..self.rng.u8(2..=3) {
            let mask = self.pick(&[0xffff, 0xffff, 0xffff, -1, -1, 0xfffe]);
            emit!(self, "{high} = {sum}\n{high} >>= 16\n{sum} &= {mask}\n{sum} += {high}");
        }
        let mask = self.pick(&[0xffff, 0xffff, 0x1_ffff, -1]);
        emit!(self, "{sum} ^= -1\n{sum} &= {mask}\n{high} = {sum}");
        Some(())
    }

    /// `if (flags & bit) sum op= source >> shift`, several times and without branches.
    pub(super) fn masked_terms(&mut self) -> Option<()> {
        let [sum, flags, source, term, mask] =
            (self.scalars().len() >= 5).then(|| self.distinct_scalars())?;
        let (is_wide, op) = (self.one_in(3), self.pick(&["^=", "^=", "+=", "|=", "-="]));
        let name = |reg: xdpfit_bpf::Reg| if is_wide { reg.to_string() } else { low(reg) };
        let (top, [short_sum, short_term, short_mask]) =
            (if is_wide { 63 } else { 31 }, [sum, term, mask].map(name));
        for _ in 0..self.rng.u8(1..=4) {
            let (bit, shift) = (self.rng.u32(..=top), self.rng.u32(..40));
            emit!(self, "{term} = {source}\n{term} >>= {shift}\n{mask} = {flags}");
            if self.one_in(5) {
                emit!(self, "{mask} ^= -1");
            }
            match self.rng.u8(..6) {
                0 => emit!(self, "{mask} >>= {bit}\n{mask} &= 1\n{short_mask} = -{short_mask}"),
                1 => emit!(self, "{short_mask} <<= {bit}\n{short_mask} s>>= {}", top - 1),
                _ => emit!(self, "{short_mask} <<= {bit}\n{short_mask} s>>= {top}"),
            }
            emit!(self, "{short_term} &= {short_mask}\n{short_sum} {op} {short_term}");
        }
        emit!(self, "{term} = {sum}\n{mask} = {flags}");
        Some(())
    }

    /// A binary search for one of a few cases, as LLVM makes of a `switch`.
    pub(super) fn switch(&mut self) -> Option<()> {
        let [value, result] = self.distinct_scalars().map(low);
        let [upper, default, done] = [self.label(), self.label(), self.label()];
        let cases = [self.label(), self.label(), self.label(), self.label()];
        emit!(
            self,
            "{value} &= 7\nif {value} {} {} goto {upper}",
            self.pick(&["s>", ">", ">="]),
            self.rng.u8(..8)
        );
        for (index, case) in cases.iter().enumerate() {
            if index == 2 {
                emit!(self, "goto {}\n{upper}:", if self.one_in(5) { &done } else { &default });
            }
            emit!(self, "if {value} == {} goto {case}", self.rng.usize(..4) + index / 2 * 4);
        }
        for arm in [&default].into_iter().chain(&cases) {
            emit!(self, "{arm}:\n{result} ^= {}\n{result} += {value}\ngoto {done}", self.immediate());
        }
        emit!(self, "{done}:");
        Some(())
    }
}
