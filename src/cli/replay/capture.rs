//! Reading pcap and pcapng captures as a stream, and writing pcap.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::ProgressBar;
use pcap_file::pcap::{PcapHeader, PcapReader, PcapWriter, RawPcapPacket};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption,
};
use pcap_file::pcapng::{Block, PcapNgReader};
use pcap_file::{DataLink, Endianness, PcapError, TsResolution};

use crate::cli::common::output::{OutputFile, cannot_write};
use crate::cli::common::{input, terminal};

const PCAPNG_MAGIC: &[u8] = b"\n\r\r\n";
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

const HAS_CHECK_SEQUENCE: u32 = 1 << 26;

/// The snapshot length that tcpdump writes.
const SNAPSHOT_LENGTH: u32 = 1 << 18;

pub(crate) struct Packet<'a> {
    /// Its position in the capture, from 1 as in Wireshark.
    pub(crate) number: u64,
    pub(crate) time: Duration,
    pub(crate) data: &'a [u8],
}

enum Reader {
    Pcap(PcapReader<Box<dyn Read>>),
    PcapNg(PcapNgReader<Box<dyn Read>>),
}

/// What a capture says of a packet besides its bytes.
struct Record {
    time: Duration,
    wire_length: u32,
}

/// An open capture of Ethernet frames. It shows a progress bar until it has been read or is dropped.
pub(crate) struct Capture {
    path: PathBuf,
    reader: Reader,
    progress: ProgressBar,
    data: Vec<u8>,
    packets: u64,
    cut_packets: u64,
}

impl Capture {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let (mut file, mut magic) =
            (input::open(path).with_context(|| input::cannot_read(path))?, Vec::new());
        file.by_ref().take(4).read_to_end(&mut magic).with_context(|| input::cannot_read(path))?;
        let progress = match file.metadata()?.len() {
            // A pipe has no length.
            0 => ProgressBar::hidden(),
            length => terminal::progress_bar(length, "{bytes}/{total_bytes}"),
        };
        let stream = Box::new(progress.wrap_read(io::Cursor::new(magic.clone()).chain(file)));
        let reader = Reader::new(&magic, stream).with_context(|| path.display().to_string())?;
        Ok(Self { path: path.to_owned(), reader, progress, data: Vec::new(), packets: 0, cut_packets: 0 })
    }

    pub(crate) fn next_packet(&mut self) -> Result<Option<Packet<'_>>> {
        let record = self.reader.next_record(&mut self.data);
        let record =
            record.with_context(|| format!("{}: packet {}", self.path.display(), self.packets + 1))?;
        let Some(Record { time, wire_length }) = record else {
            self.progress.finish_and_clear();
            if self.cut_packets > 0 {
                let (path, cut) = (self.path.display(), std::mem::take(&mut self.cut_packets));
                terminal::warning(format_args!(
                    "{path}: {cut} of the packets were captured only in part, and ran as such"
                ));
            }
            return Ok(None);
        };
        self.packets += 1;
        self.cut_packets += u64::from(wire_length as usize > self.data.len());
        Ok(Some(Packet { number: self.packets, time, data: &self.data }))
    }
}

impl Reader {
    fn new(magic: &[u8], stream: Box<dyn Read>) -> Result<Self> {
        ensure!(!magic.is_empty(), "the file is empty");
        ensure!(!magic.starts_with(GZIP_MAGIC), "the file is compressed; unpack it with gunzip");
        if magic == PCAPNG_MAGIC {
            return Ok(Self::PcapNg(PcapNgReader::new(stream).map_err(explain)?));
        }
        let reader = PcapReader::new(stream).map_err(|_| anyhow!("not a pcap or pcapng capture"))?;
        check_link((u32::from(reader.header().datalink) & 0xffff).into())?;
        Ok(Self::Pcap(reader))
    }

    /// Puts the next packet's bytes in `data`.
    fn next_record(&mut self, data: &mut Vec<u8>) -> Result<Option<Record>> {
        data.clear();
        match self {
            Self::Pcap(reader) => next_of_pcap(reader, data),
            Self::PcapNg(reader) => next_of_pcapng(reader, data),
        }
    }
}

fn next_of_pcap(reader: &mut PcapReader<impl Read>, data: &mut Vec<u8>) -> Result<Option<Record>> {
    let tick = if reader.header().ts_resolution == TsResolution::MicroSecond { 1000 } else { 1 };
    // The top of the link type's field may give the length of a check sequence, in pairs of bytes.
    let link = u32::from(reader.header().datalink);
    let check_bytes = if link & HAS_CHECK_SEQUENCE == 0 { 0 } else { 2 * (link >> 28) };
    // The library's own checks would refuse every packet that the snapshot length has cut.
    let Some(packet) = reader.next_raw_packet().transpose().map_err(explain)? else { return Ok(None) };
    let wire_length = packet.orig_len.saturating_sub(check_bytes);
    data.extend_from_slice(&packet.data);
    data.truncate(if check_bytes == 0 { usize::MAX } else { wire_length as usize });
    let time =
        Duration::from_secs(packet.ts_sec.into()) + Duration::from_nanos(u64::from(packet.ts_frac) * tick);
    Ok(Some(Record { time, wire_length }))
}

fn next_of_pcapng(reader: &mut PcapNgReader<impl Read>, data: &mut Vec<u8>) -> Result<Option<Record>> {
    loop {
        // The library reads the two words of an old block's time as one number.
        let swap = if reader.section().endianness == Endianness::Little { 32 } else { 0 };
        let Some(block) = reader.next_block() else { return Ok(None) };
        let block = block.map_err(explain)?;
        let is_padded = matches!(block, Block::SimplePacket(_));
        let (interface, ticks, wire_length, bytes) = match block {
            // The library takes the ticks for nanoseconds, whatever the interface says.
            Block::EnhancedPacket(it) => (it.interface_id, it.timestamp.as_nanos(), it.original_len, it.data),
            Block::Packet(it) => {
                (it.interface_id.into(), it.timestamp.rotate_left(swap).into(), it.original_len, it.data)
            }
            Block::SimplePacket(it) => (0, 0, it.original_len, it.data),
            _ => continue,
        };
        data.extend_from_slice(bytes.get(..wire_length as usize).unwrap_or(&bytes));
        let interface =
            reader.interfaces().get(interface as usize).context("its interface is not described")?;
        check_link(interface.linktype)?;
        if is_padded && interface.snaplen != 0 {
            data.truncate(interface.snaplen as usize);
        }
        return Ok(Some(Record { time: time_of(ticks, interface), wire_length }));
    }
}

fn time_of(ticks: u128, interface: &InterfaceDescriptionBlock<'_>) -> Duration {
    let (mut resolution, mut offset) = (6, 0);
    for option in &interface.options {
        match *option {
            InterfaceDescriptionOption::IfTsResol(given) => resolution = u32::from(given),
            InterfaceDescriptionOption::IfTsOffset(seconds) => offset = seconds,
            _ => {}
        }
    }
    let per_second = match resolution {
        digits @ ..0x80 => 10u128.saturating_pow(digits),
        bits => 1 << (bits - 0x80),
    };
    let time = Duration::from_nanos((ticks * 1_000_000_000 / per_second) as u64);
    // The offset is signed.
    Duration::new(time.as_secs().wrapping_add(offset), time.subsec_nanos())
}

fn check_link(link: DataLink) -> Result<()> {
    match link {
        DataLink::ETHERNET => Ok(()),
        DataLink::LINUX_SLL | DataLink::LINUX_SLL2 => {
            bail!(
                "not an Ethernet capture, but a Linux cooked one; capture on one interface instead of `any`"
            )
        }
        other => bail!("not an Ethernet capture: its link type is {other:?}"),
    }
}

fn explain(error: PcapError) -> anyhow::Error {
    match error {
        PcapError::IoError(error) if error.kind() != io::ErrorKind::UnexpectedEof => error.into(),
        PcapError::IoError(_) | PcapError::IncompleteBuffer => anyhow!("the capture is truncated"),
        other => anyhow!("the capture is damaged: {other}"),
    }
}

/// A pcap file that appears once it is finished.
pub(crate) struct CaptureWriter {
    path: PathBuf,
    writer: PcapWriter<OutputFile>,
}

impl CaptureWriter {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        let header = PcapHeader {
            snaplen: SNAPSHOT_LENGTH,
            endianness: Endianness::native(),
            ..PcapHeader::default()
        };
        let writer =
            PcapWriter::with_header(OutputFile::create(path)?, header).with_context(|| cannot_write(path))?;
        Ok(Self { path: path.to_owned(), writer })
    }

    pub(crate) fn write(&mut self, time: Duration, data: &[u8]) -> Result<()> {
        let (ts_sec, ts_frac, length) = (time.as_secs() as u32, time.subsec_micros(), data.len() as u32);
        let packet = RawPcapPacket { ts_sec, ts_frac, incl_len: length, orig_len: length, data: data.into() };
        self.writer.write_raw_packet(&packet).with_context(|| cannot_write(&self.path))?;
        Ok(())
    }

    pub(crate) fn finish(self) -> Result<()> {
        self.writer.into_writer().commit()
    }
}
