//! Reading pcap and pcapng captures as a stream, and writing pcap.
//!
//! ```
//! use xdpfit::capture::Capture;
//!
//! let mut capture = Capture::new(std::fs::File::open("tests/corpus/nat44.pcap")?)?;
//! while let Some(packet) = capture.next_packet()? {
//!     assert!(packet.data.len() >= 14, "packet {} has no Ethernet header", packet.number);
//! }
//! assert!(!capture.is_cut_off());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::io::{self, Read, Write};
use std::time::Duration;

use pcap_parser::traits::{PcapNGPacketBlock, PcapReaderIterator};
use pcap_parser::{
    Block, EnhancedPacketBlock, InterfaceDescriptionBlock, LegacyPcapBlock, Linktype, OptionCode,
    PcapBlockOwned, PcapError, PcapHeader, PcapNGOption, ToVec,
};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const NANOSECOND_MAGIC: u32 = 0xa1b2_3c4d;

/// The longest record of pcapng, which may hold more than a packet.
const MAX_BLOCK_BYTES: usize = 8 << 20;

/// The snapshot length that tcpdump writes, and the longest record of pcap that it reads.
const SNAPSHOT_LENGTH: u32 = 1 << 18;

/// In the link type of pcap: the top four bits count the check sequence, in pairs of bytes.
const HAS_CHECK_SEQUENCE: u32 = 1 << 26;

const OBSOLETE_PACKET_BLOCK: u32 = 2;
const PACKET_FLAGS: OptionCode = OptionCode(2);
const CHECK_SEQUENCE_LENGTH: OptionCode = OptionCode(13);

const MICROSECONDS: u128 = 1_000_000;
const NANOSECONDS: u128 = 1_000_000_000;

/// Why a capture cannot be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CaptureError {
    /// Reading failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// There are no bytes.
    #[error("the file is empty")]
    Empty,
    /// It starts as gzip does.
    #[error("the file is compressed; unpack it with gunzip")]
    Compressed,
    /// It has no whole header of either format.
    #[error("not a pcap or pcapng capture")]
    NotCapture,
    /// It was made on the interface `any`.
    #[error("not an Ethernet capture, but a Linux cooked one; capture on one interface instead of `any`")]
    Cooked,
    /// It has this other link type.
    #[error("not an Ethernet capture: its link type is {0}")]
    NotEthernet(String),
    /// It contradicts itself.
    #[error("the capture is damaged: {0}")]
    Damaged(&'static str),
}

/// One Ethernet frame, less any check sequence that the capture declares.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Packet<'a> {
    /// Its position in the capture, from 1 as in Wireshark.
    pub number: u64,
    /// When it was seen, since 1970.
    pub time: Duration,
    /// The bytes that were captured.
    pub data: &'a [u8],
    /// Whether the snapshot length has cut it short.
    pub is_partial: bool,
}

/// An open capture. Memory does not grow with its length.
pub struct Capture<'a> {
    reader: Box<dyn PcapReaderIterator + Send + 'a>,
    section: Section,
    data: Vec<u8>,
    packets: u64,
    is_cut_off: bool,
}

/// What the headers so far say about the records that follow. A pcap file counts as one interface.
#[derive(Default)]
struct Section {
    is_pcap: bool,
    is_big_endian: bool,
    interfaces: Vec<Interface>,
}

struct Interface {
    link: Linktype,
    ticks_per_second: u128,
    start_seconds: i64,
    check_bytes: u32,
    /// Zero if there is no limit.
    snapshot_length: u32,
}

/// A packet as any kind of record holds it.
struct Record<'a> {
    interface: u32,
    ticks: u128,
    wire_length: u32,
    /// Overrides the interface's.
    check_bytes: Option<u32>,
    data: &'a [u8],
}

impl<'a> Capture<'a> {
    /// Reads the header. The stream needs no buffering.
    pub fn new(mut stream: impl Read + Send + 'a) -> Result<Self, CaptureError> {
        // The parser wants the whole header from its first read, which a pipe does not promise.
        let mut start = Vec::new();
        stream.by_ref().take(SNAPSHOT_LENGTH.into()).read_to_end(&mut start)?;
        if start.is_empty() {
            return Err(CaptureError::Empty);
        } else if start.starts_with(GZIP_MAGIC) {
            return Err(CaptureError::Compressed);
        }
        let mut section = Section::default();
        if let Ok((_, header)) = pcap_parser::parse_pcap_header(&start) {
            section = Section::of_pcap(&header);
            check_link(section.interfaces[0].link)?;
        }
        let reader = pcap_parser::create_reader(MAX_BLOCK_BYTES, io::Cursor::new(start).chain(stream));
        let reader = reader.map_err(|_| CaptureError::NotCapture)?;
        Ok(Self { reader, section, data: Vec::new(), packets: 0, is_cut_off: false })
    }

    /// The next packet, or `None` after the last whole one.
    pub fn next_packet(&mut self) -> Result<Option<Packet<'_>>, CaptureError> {
        loop {
            match self.reader.next() {
                Ok((length, block)) => {
                    let packet = self.section.read(&block, &mut self.data)?;
                    self.reader.consume(length);
                    if let Some((time, is_partial)) = packet {
                        self.packets += 1;
                        return Ok(Some(Packet { number: self.packets, time, data: &self.data, is_partial }));
                    }
                }
                Err(PcapError::Eof) => return Ok(None),
                Err(PcapError::Incomplete(_) | PcapError::UnexpectedEof | PcapError::BufferTooSmall) => {
                    if !self.read_more()? {
                        self.is_cut_off = true;
                        return Ok(None);
                    }
                }
                Err(_) => return Err(CaptureError::Damaged("a record is malformed")),
            }
        }
    }

    /// Whether the file has ended in the middle of a record, as it does when the capturing program is killed.
    pub fn is_cut_off(&self) -> bool {
        self.is_cut_off
    }

    /// Whether its times can be finer than microseconds.
    pub fn has_nanoseconds(&self) -> bool {
        !self.section.is_pcap || self.section.interfaces[0].ticks_per_second > MICROSECONDS
    }

    /// Reads more of an incomplete record, unless the file has ended.
    fn read_more(&mut self) -> Result<bool, CaptureError> {
        if !self.section.can_be_completed(self.reader.data()) {
            return Err(CaptureError::Damaged("a record has an impossible length"));
        }
        if self.reader.reader_exhausted() {
            return Ok(false);
        }
        self.reader.refill().map_err(|_| io::Error::other("reading it failed"))?;
        Ok(true)
    }
}

impl Section {
    fn of_pcap(header: &PcapHeader) -> Self {
        let link = header.network.0 as u32;
        let interface = Interface {
            link: Linktype((link & 0xffff) as i32),
            ticks_per_second: if header.is_nanosecond_precision() { NANOSECONDS } else { MICROSECONDS },
            start_seconds: 0,
            check_bytes: if link & HAS_CHECK_SEQUENCE == 0 { 0 } else { 2 * (link >> 28) },
            snapshot_length: header.snaplen,
        };
        Self { is_pcap: true, is_big_endian: header.is_bigendian(), interfaces: vec![interface] }
    }

    /// Takes in a block. A packet's bytes go to `data`, and its time and whether it is partial are returned.
    fn read(
        &mut self,
        block: &PcapBlockOwned,
        data: &mut Vec<u8>,
    ) -> Result<Option<(Duration, bool)>, CaptureError> {
        let record = match block {
            PcapBlockOwned::Legacy(packet) => self.pcap_record(packet),
            PcapBlockOwned::NG(Block::EnhancedPacket(packet)) => self.enhanced_record(packet),
            PcapBlockOwned::NG(Block::SimplePacket(packet)) => {
                // It has no captured length, and is padded.
                let limit = self.interface(0)?.snapshot_length as usize;
                let data = packet.data.get(..limit).filter(|_| limit != 0).unwrap_or(packet.data);
                Record { interface: 0, ticks: 0, wire_length: packet.origlen, check_bytes: None, data }
            }
            PcapBlockOwned::NG(Block::Unknown(block))
                if self.word(&block.block_type.to_le_bytes(), 0) == Some(OBSOLETE_PACKET_BLOCK) =>
            {
                self.obsolete_record(block.data).ok_or(CaptureError::Damaged("a record is malformed"))?
            }
            PcapBlockOwned::NG(Block::SectionHeader(header)) => {
                *self = Self { is_big_endian: header.big_endian(), ..Self::default() };
                return Ok(None);
            }
            PcapBlockOwned::NG(Block::InterfaceDescription(description)) => {
                self.interfaces.push(self.describe(description));
                return Ok(None);
            }
            _ => return Ok(None),
        };
        let interface = self.interface(record.interface)?;
        check_link(interface.link)?;
        let length = record.wire_length.saturating_sub(record.check_bytes.unwrap_or(interface.check_bytes));
        data.clear();
        data.extend_from_slice(record.data.get(..length as usize).unwrap_or(record.data));
        Ok(Some((interface.time_of(record.ticks), data.len() < length as usize)))
    }

    fn interface(&self, index: u32) -> Result<&Interface, CaptureError> {
        self.interfaces.get(index as usize).ok_or(CaptureError::Damaged("its interface is not described"))
    }

    fn pcap_record<'b>(&self, packet: &LegacyPcapBlock<'b>) -> Record<'b> {
        let ticks =
            u128::from(packet.ts_sec) * self.interfaces[0].ticks_per_second + u128::from(packet.ts_usec);
        // Some writers leave the length on the wire at zero.
        let wire_length = packet.origlen.max(packet.caplen);
        Record { interface: 0, ticks, wire_length, check_bytes: None, data: packet.data }
    }

    fn enhanced_record<'b>(&self, packet: &'b EnhancedPacketBlock) -> Record<'b> {
        let flags = option(&packet.options, PACKET_FLAGS).and_then(|flags| self.word(flags, 0));
        Record {
            interface: packet.if_id,
            ticks: u128::from(packet.ts_high) << 32 | u128::from(packet.ts_low),
            wire_length: packet.origlen,
            // Bits 5 to 8, which are zero if the length is not known.
            check_bytes: flags.map(|flags| flags >> 5 & 0xf).filter(|&bytes| bytes != 0),
            data: packet.packet_data(),
        }
    }

    /// The parser does not know this block. It starts as an enhanced one does, but with a 16-bit interface.
    fn obsolete_record<'b>(&self, body: &'b [u8]) -> Option<Record<'b>> {
        let [first, high, low, captured, wire_length] = [0, 1, 2, 3, 4].map(|index| self.word(body, index));
        Some(Record {
            interface: if self.is_big_endian { first? >> 16 } else { first? & 0xffff },
            ticks: u128::from(high?) << 32 | u128::from(low?),
            wire_length: wire_length?,
            check_bytes: None,
            data: body.get(20..)?.get(..captured? as usize)?,
        })
    }

    fn describe(&self, description: &InterfaceDescriptionBlock) -> Interface {
        // The parser reads this option as little-endian in any section.
        let offset = description.if_tsoffset;
        Interface {
            link: description.linktype,
            ticks_per_second: match u32::from(description.if_tsresol) {
                digits @ ..0x80 => 10u128.saturating_pow(digits),
                bits => 1 << (bits - 0x80),
            },
            start_seconds: if self.is_big_endian { offset.swap_bytes() } else { offset },
            // The specification says bits, but its example and most writers give bytes.
            check_bytes: match option(&description.options, CHECK_SEQUENCE_LENGTH) {
                Some(&[bytes @ ..8]) => bytes.into(),
                Some(&[bits]) => u32::from(bits) / 8,
                _ => 0,
            },
            snapshot_length: description.snaplen,
        }
    }

    /// Whether more bytes could make a record of `start`. If not, the file is damaged rather than cut off.
    fn can_be_completed(&self, start: &[u8]) -> bool {
        if self.is_pcap {
            return self.word(start, 2).is_none_or(|captured| captured <= SNAPSHOT_LENGTH);
        }
        // A new section may have the other byte order.
        let is_new_section = self.word(start, 0) == Some(pcap_parser::SHB_MAGIC);
        let is_possible = |length: u32| (start.len() + 1..MAX_BLOCK_BYTES).contains(&(length as usize));
        self.word(start, 1)
            .is_none_or(|length| is_possible(length) || is_new_section && is_possible(length.swap_bytes()))
    }

    fn word(&self, bytes: &[u8], index: usize) -> Option<u32> {
        let word = *bytes.as_chunks().0.get(index)?;
        Some(if self.is_big_endian { u32::from_be_bytes(word) } else { u32::from_le_bytes(word) })
    }
}

impl Interface {
    fn time_of(&self, ticks: u128) -> Duration {
        let seconds = (ticks / self.ticks_per_second) as u64;
        let nanoseconds = ticks % self.ticks_per_second * NANOSECONDS / self.ticks_per_second;
        Duration::new(seconds.saturating_add_signed(self.start_seconds), nanoseconds as u32)
    }
}

fn option<'a>(options: &'a [PcapNGOption], code: OptionCode) -> Option<&'a [u8]> {
    options.iter().find(|option| option.code == code)?.as_bytes().ok()
}

fn check_link(link: Linktype) -> Result<(), CaptureError> {
    match link {
        Linktype::ETHERNET => Ok(()),
        Linktype::LINUX_SLL | Linktype::LINUX_SLL2 => Err(CaptureError::Cooked),
        other => Err(CaptureError::NotEthernet(other.to_string())),
    }
}

/// Writes Ethernet frames as a pcap file.
pub struct CaptureWriter<W> {
    out: W,
    has_nanoseconds: bool,
}

impl<W: Write> CaptureWriter<W> {
    /// Writes the header. Times are kept to the nanosecond or, as older programs need, to the microsecond.
    pub fn new(mut out: W, has_nanoseconds: bool) -> io::Result<Self> {
        let mut header = PcapHeader { snaplen: SNAPSHOT_LENGTH, ..PcapHeader::new() };
        if has_nanoseconds {
            header.magic_number = NANOSECOND_MAGIC;
        }
        out.write_all(&header.to_vec_raw().map_err(io::Error::other)?)?;
        Ok(Self { out, has_nanoseconds })
    }

    /// Adds a packet that was seen at `time`, since 1970.
    pub fn write(&mut self, time: Duration, data: &[u8]) -> io::Result<()> {
        let fraction = if self.has_nanoseconds { time.subsec_nanos() } else { time.subsec_micros() };
        let (ts_sec, length) = (time.as_secs() as u32, data.len() as u32);
        let record = LegacyPcapBlock { ts_sec, ts_usec: fraction, caplen: length, origlen: length, data };
        self.out.write_all(&record.to_vec_raw().map_err(io::Error::other)?)
    }

    /// What has been written to, not yet flushed.
    pub fn into_inner(self) -> W {
        self.out
    }
}
