//! The names that assembly gives to commands, CSRs and the other numbered things.

use std::sync::LazyLock;

use crate::{Csr, Operation, StateTest};

/// A unit that takes commands.
#[derive(Clone, Copy)]
pub(crate) struct Unit {
    pub(crate) name: Option<&'static str>,
    /// Its number on the bus, which GNU prints for an action that has no name.
    pub(super) bus_id: i8,
    /// The first value of the action field that selects it.
    pub(super) first_action: u8,
}

const UNITS: [Unit; 12] = {
    const fn unit(first_action: u8, name: &'static str, bus_id: i8) -> Unit {
        Unit { name: Some(name), bus_id, first_action }
    }
    const fn gap(first_action: u8) -> Unit {
        Unit { name: None, bus_id: -1, first_action }
    }
    [
        unit(0x00, "ila", 6),
        unit(0x04, "nbi", 1),
        gap(0x08),
        unit(0x0c, "pcie", 9),
        gap(0x10),
        unit(0x14, "crypto", 12),
        unit(0x18, "arm", 10),
        unit(0x1c, "ct", 14),
        gap(0x20),
        unit(0x30, "sram", 2),
        unit(0x40, "mem", 7),
        unit(0x60, "cls", 15),
    ]
};

impl Unit {
    pub(crate) fn exists(name: &str) -> bool {
        UNITS.iter().any(|unit| unit.name.is_some_and(|known| known.eq_ignore_ascii_case(name)))
    }
}

/// An operation's name for each value of the length field.
type Names = [Option<&'static str>; 8];

/// Each operation that has a name.
static COMMANDS: LazyLock<Vec<(Operation, Names)>> = LazyLock::new(|| {
    let row = |line: &'static str| {
        let mut columns = line.split(' ');
        let action = u8::from_str_radix(columns.next()?, 16).ok()?;
        let token = columns.next()?.parse().ok()?;
        let mut names = columns.cycle();
        Some((Operation { action, token }, std::array::from_fn(|_| names.next().filter(|&name| name != "-"))))
    };
    include_str!("commands.txt").lines().filter_map(row).collect()
});

impl Operation {
    pub(crate) fn unit(self) -> Unit {
        UNITS[UNITS.partition_point(|unit| unit.first_action <= self.action) - 1]
    }

    /// Its name, which for some operations depends on the `count`.
    pub(crate) fn name(self, count: u8) -> Option<&'static str> {
        COMMANDS.iter().find(|(operation, _)| *operation == self)?.1[usize::from(count - 1)]
    }

    /// The operation that `unit` calls `name`, and the counts with which it has that name.
    pub(crate) fn named(unit: &str, name: &str) -> Option<(Operation, Vec<u8>)> {
        // GNU joins with slashes the names that an action has in different kinds of memory.
        let matches = |known: Option<&str>, wanted| {
            known.is_some_and(|known| {
                known.split('/').chain([known]).any(|known| known.eq_ignore_ascii_case(wanted))
            })
        };
        COMMANDS.iter().filter(|(operation, _)| matches(operation.unit().name, unit)).find_map(
            |&(operation, names)| {
                let counts: Vec<u8> = (1..)
                    .zip(names)
                    .filter(|&(_, known)| matches(known, name))
                    .map(|(count, _)| count)
                    .collect();
                (!counts.is_empty()).then_some((operation, counts))
            },
        )
    }
}

/// Runs of consecutive CSRs, by the address of the first.
const CSRS: [(u16, &str); 10] = [
    (0x000, "UstorAddr"),
    (
        0x008,
        "UstorDataUpr UstorErrStat ALUOut CtxArbCtrl CtxEnables CondCodeEn CSRCtxPtr PcBreakpoint0 \
             PcBreakpoint1 PcBreakpointStatus RegErrStatus LMErrStatus LMeccErrorMask",
    ),
    (
        0x040,
        "IndCtxStatus ActCtxStatus IndCtxSglEvt ActCtxSglEvt IndCtxWkpEvt ActCtxWkpEvt IndCtxFtrCnt \
             ActCtxFtrCnt IndLMAddr0 ActLMAddr0 IndLMAddr1 ActLMAddr1 ByteIndex XferIndex IndFtrCntSgl \
             ActFtrCntSgl NNPut NNGet",
    ),
    (
        0x090,
        "IndLMAddr2 ActLMAddr2 IndLMAddr3 ActLMAddr3 IndLMAddr2BytIdx ActLMAddr2BytIdx IndLMAddr3BytIdx \
             ActLMAddr3BytIdx IndPredCC",
    ),
    (0x0c0, "TimestampLow TimestampHgh"),
    (0x0e0, "IndLMAddr0BytIdx ActLMAddr0BytIdx IndLMAddr1BytIdx ActLMAddr1BytIdx - XfrAndBytIdx"),
    (0x100, "NxtNghbrSgl PrvNghbrSgl SameMESignal"),
    (0x140, "CRCRemainder ProfileCnt PseudoRndNum"),
    (0x160, "MiscControl PcBreakpoint0Mask PcBreakpoint1Mask - Mailbox0 Mailbox1 Mailbox2 Mailbox3"),
    (0x190, "CmdIndirectRef0"),
];

fn csrs() -> impl Iterator<Item = (Csr, &'static str)> {
    let runs =
        CSRS.into_iter().flat_map(|(first, names)| (first..).step_by(4).map(Csr).zip(names.split(' ')));
    runs.filter(|&(_, name)| name != "-")
}

impl Csr {
    pub(crate) fn name(self) -> Option<&'static str> {
        csrs().find(|&(csr, _)| csr == self).map(|(_, name)| name)
    }

    pub(crate) fn named(name: &str) -> Option<Csr> {
        csrs().find(|(_, known)| known.eq_ignore_ascii_case(name)).map(|(csr, _)| csr)
    }
}

impl std::fmt::Display for Csr {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "{:#x}", self.0),
        }
    }
}

impl StateTest {
    pub(crate) fn selector_name(self, selector: u8) -> String {
        match (self, selector) {
            (StateTest::InputState | StateTest::NoInputState, 0) => "nn_empty".to_owned(),
            (StateTest::InputState | StateTest::NoInputState, 1) => "nn_full".to_owned(),
            (StateTest::InputState | StateTest::NoInputState, _) => {
                format!("ctm_ring{}_status", selector - 2)
            }
            (StateTest::RingState | StateTest::NoRingState, _) => format!("cls_ring{selector}_status"),
            _ => selector.to_string(),
        }
    }
}

/// The constant that is the left operand of `crc_be` and `crc_le`.
pub(crate) mod crc {
    /// By the value of bits 7:5.
    pub(crate) const TYPES: [Option<&str>; 8] = [
        Some("--"),
        None,
        Some("crc_ccitt"),
        None,
        Some("crc_32"),
        Some("crc_iscsi"),
        Some("crc_10"),
        Some("crc_5"),
    ];
    /// By the value of bits 2:0.
    pub(crate) const BYTES: [&str; 7] =
        ["bytes_0_3", "bytes_1_3", "bytes_2_3", "byte_3", "bytes_0_2", "bytes_0_1", "byte_0"];
    pub(crate) const TYPE_SHIFT: u8 = 5;
    pub(crate) const BIT_SWAP: u8 = 1 << 4;
    pub(crate) const LITTLE_ENDIAN: u8 = 1 << 3;
    pub(crate) const BYTES_MASK: u8 = 7;
}
