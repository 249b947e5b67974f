//! Instructions that the driver refuses whatever their operands hold.

use xdpfit_bpf::helper::CardFeature;
use xdpfit_bpf::{AluOp, AtomicOp, ByteOrder, Helper, Insn, Operand, Slot};
use xdpfit_nfp::{Profile, profile};

use super::{Findings, Rule};

const OPCODE_MAY_GOTO: u8 = 0xe5;

pub(crate) fn check(slot: Slot, insn: Insn, profile: &Profile, findings: &mut Findings) {
    let (rule, message) = match insn {
        Insn::Alu { op: AluOp::Mod | AluOp::SMod, .. } => {
            (Rule::Remainder, "the driver has no remainder operation")
        }
        Insn::Swap { order: ByteOrder::Reversed, .. } => {
            (Rule::ByteSwap, "the driver does not know `bswap` (cpu v4)")
        }
        Insn::Swap { order: ByteOrder::Little, .. } => {
            (Rule::ByteSwap, "the driver does not know conversions to little-endian")
        }
        Insn::Load { signed: true, .. } => {
            (Rule::SignExtendingLoad, "the driver does not know sign-extending loads (cpu v4)")
        }
        Insn::Store { src: Operand::Imm(_), .. } => {
            (Rule::StoreImmediate, "the driver cannot translate the store of an immediate")
        }
        Insn::Jump { long: true, .. } => (Rule::NewJump, "the driver does not know `gotol` (cpu v4)"),
        Insn::Unknown { bits } if bits as u8 == OPCODE_MAY_GOTO => {
            (Rule::NewJump, "the driver does not know `may_goto`")
        }
        Insn::Atomic { op: AtomicOp::Add { fetch: true }, .. } => {
            (Rule::AtomicOperation, "the driver's atomic add cannot fetch the old value")
        }
        Insn::Atomic { op, .. } if op != (AtomicOp::Add { fetch: false }) => {
            (Rule::AtomicOperation, "the only atomic operation that the driver has is add")
        }
        Insn::CallHelper { helper } => return check_helper(slot, helper, profile, findings),
        _ => return,
    };
    findings.at(slot, rule, message);
}

fn check_helper(slot: Slot, helper: Helper, profile: &Profile, findings: &mut Findings) {
    let has = |routine| profile.helpers.address(routine).is_some();
    let head = profile.adjust_head;
    let is_in_firmware = match helper.card_feature() {
        Some(CardFeature::Lookup) => has(profile::Helper::Lookup),
        Some(CardFeature::Update) => has(profile::Helper::Update),
        Some(CardFeature::Delete) => has(profile::Helper::Delete),
        Some(CardFeature::EventOutput) => has(profile::Helper::EventOutput),
        Some(CardFeature::Random) => profile.capabilities.prandom,
        Some(CardFeature::AdjustTail) => profile.capabilities.adjust_tail,
        // The driver compares with both limits as 8-bit immediates.
        Some(CardFeature::AdjustHead) => {
            profile.capabilities.adjust_head && head.min_offset.max(head.max_offset) <= 255
        }
        None => {
            let what = if helper.is_kernel_function() { "kernel function" } else { "helper" };
            let message = format_args!("the driver does not offload the {what} `{helper}`");
            return findings.at(slot, Rule::UnsupportedHelper, message);
        }
    };
    if !is_in_firmware {
        let message = format_args!("the firmware `{}` lacks `{helper}`", profile.name);
        findings.at(slot, Rule::MissingInFirmware, message);
    }
}
