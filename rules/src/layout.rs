//! The settings and the tables, as both the program and the compiler see them. `xdp-prog` compiles this file too.
//!
//! A loaded filter outlives the binary that loaded it, so a table whose layout changes must change its name.
//!
//! Every table holds two *sides*: one for the rules in force, and one in which the next rules are prepared.

/// The index of a 32-bit word of the settings, which are frozen when the program is loaded.
#[derive(Clone, Copy)]
pub(crate) enum Setting {
    /// The side that is in force, or [`SWITCHED`].
    Side,
    /// The outcome of a packet for which no table has a better one.
    Fallback,
    /// A bit for each [`Field`] that is read. An address or a port's context needs [`Field::Link`] too.
    /// The other bytes need only a position.
    Read,
    /// [`Flag`]s.
    Flags,
    /// How many fields select a bit vector. The others lead straight to an outcome.
    Selectors,
    /// How many chunks each bit vector has.
    Chunks,
    /// [`MAX_SIGNATURES`] groups of [`SIGNATURE_WORDS`].
    Signatures,
    /// For each field by its number, its position among those that select a vector, counted from 1; or 0.
    Positions = Self::Signatures as isize + (MAX_SIGNATURES * SIGNATURE_WORDS) as isize,
}

pub(crate) const SETTING_WORDS: usize =
    (Setting::Positions as usize + FIRST_ADDRESS_BYTE as usize + 16 + 16 + 12).next_multiple_of(2);

/// The side is the value of the switch, a map of one word, and so can change while the program runs.
pub(crate) const SWITCHED: u32 = 2;

#[derive(Clone, Copy)]
pub(crate) enum Flag {
    /// The rules ask for nothing but one port, which is looked up whole in the table of ports.
    OnlyPort = 1,
    /// The key of a port includes the [`link::PORT_CONTEXT`].
    PortContext = 2,
    /// The four bytes after the IP headers are read, whatever the protocol: for ICMP, SCTP's ports, or themselves.
    FirstBytes = 4,
    /// An IPv6 source in `::ffff:0:0/96` counts as its IPv4 address.
    MappedSources = 8,
    /// Both addresses are read whole, even those that are not searched for.
    WholeAddresses = 16,
}

/// The context of a port is the protocol, or [`NO_BYTE`], and from this bit up the link's.
pub(crate) const PORT_LINK_SHIFT: u32 = 9;

/// The index of a word in a signature's group of settings.
#[derive(Clone, Copy)]
pub(crate) enum SignatureWord {
    /// In bytes; 0 if the group is unused.
    Length,
    /// The outcome of the first rule that asks for nothing but this signature, or 0.
    Outcome,
    /// The chunk that has the other rules that ask for it, counted from 1, or 0.
    Chunk,
    /// Four words, aligned to eight bytes: a window that ends in it.
    Pattern = 4,
    /// Four words: which bits of those belong to it.
    Mask = Self::Pattern as isize + 4,
}

pub(crate) const SIGNATURE_WORDS: usize = SignatureWord::Mask as usize + 4;
pub(crate) const SIGNATURE_BYTES: usize = 16;
pub(crate) const MAX_SIGNATURES: usize = 4;

/// How many bytes of a payload are searched: more than a card can address. The verifier walks each one.
pub(crate) const SCAN_DEPTH: u32 = 2048;

/// What the program can read from a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Field {
    // These are searched for by prefix, which gives an outcome or a class.
    Source4,
    Source6,
    Destination4,
    Destination6,
    SourcePort,
    DestinationPort,
    SourceMac,
    DestinationMac,
    EtherType,
    Length,
    OuterTag,
    InnerTag,
    // These are bytes, and each value is its own class.
    Link,
    Protocol,
    Tos,
    Ttl,
    Fragment,
    TcpFlags,
    TcpFlagsHigh,
    IcmpType,
    IcmpCode,
    // The four bytes after the IP headers.
    Data0,
    Data1,
    Data2,
    Data3,
}

/// A mask that is no prefix makes fields of single bytes, numbered from here: 16 of the source, 16 of the destination,
/// and the frame's first 12.
pub(crate) const FIRST_ADDRESS_BYTE: u32 = Field::Data3 as u32 + 1;

/// How many fields can select a bit vector.
pub(crate) const MAX_INTERSECTED: usize = 32;

/// The class of a byte that the packet does not have.
pub(crate) const NO_BYTE: u32 = 0x100;

/// The bits of [`Field::Link`].
pub(crate) mod link {
    pub(crate) const IPV4: u32 = 1;
    pub(crate) const IPV6: u32 = 2;
    /// There is a tag. The three bits above are set for a second, a third and a fourth.
    pub(crate) const TAGGED: u32 = 4;
    /// The outer tag is 802.1ad. The bit above says the same of the second.
    pub(crate) const SERVICE_TAG: u32 = 0x40;
    pub(crate) const PORT_CONTEXT: u32 = IPV4 | IPV6 | TAGGED;
}

/// The values of [`Field::Fragment`].
pub(crate) mod fragment {
    pub(crate) const WHOLE: u32 = 0;
    pub(crate) const FIRST: u32 = 1;
    pub(crate) const LATER: u32 = 2;
}

pub(crate) mod protocol {
    pub(crate) const ICMP: u32 = 1;
    pub(crate) const TCP: u32 = 6;
    pub(crate) const UDP: u32 = 17;
    pub(crate) const ICMPV6: u32 = 58;
    pub(crate) const SCTP: u32 = 132;
}

/// An outcome is `rank << RANK_SHIFT | counter << 1`. An earlier rule has a higher rank, so the greatest outcome wins.
/// An odd counter drops the packet. The low bit is set for web traffic, to index the counters.
pub(crate) const RANK_SHIFT: u32 = 17;

/// The counter of packets whose headers cannot be followed.
pub(crate) const MALFORMED: u32 = BLOCK_COUNTERS[2] + 2;

/// The counters of `[block]`: for its addresses, its ports and its signature.
pub(crate) const BLOCK_COUNTERS: [u32; 3] = [1, 3, 5];

/// What a search finds where no rule asks for the value. It is a class, and is less than every outcome. (0 is what a
/// side holds of an entry that only the other side has.)
pub(crate) const UNLISTED: u32 = 1;

/// A rope is the prefix lengths to try, one after each miss, in units of four bits. The first is in the lowest bits.
pub(crate) const ROPE_BITS: u32 = 6;

/// The prefix lengths of a search, which are every fourth from the shortest up to the key's width.
#[derive(Clone, Copy)]
pub(crate) struct Search {
    /// The most lookups that it takes.
    pub(crate) depth: u32,
    /// Where it starts.
    pub(crate) rope: u32,
}

const fn search(shortest: u32, width: u32) -> Search {
    let (mut lengths, mut search) = ((width - shortest) / 4 + 1, Search { depth: 0, rope: 0 });
    while lengths > 0 {
        lengths /= 2;
        search.rope |= (shortest / 4 + lengths) << (search.depth * ROPE_BITS);
        search.depth += 1;
    }
    search
}

pub(crate) const IPV4_SEARCH: Search = search(8, 32);
pub(crate) const IPV6_SEARCH: Search = search(8, 128);
/// For a number of 16 bits, with its context above it.
pub(crate) const NUMBER_SEARCH: Search = search(24, 32);
pub(crate) const MAC_SEARCH: Search = search(128, 128);

/// The first word of a key in the narrow and the wide table. The prefix follows, shifted to the right.
pub(crate) const fn prefix_tag(field: Field, nibbles: u32) -> u32 {
    (field as u32) << 8 | nibbles
}

/// The first word of the key that leads from a bit of a vector to its rule's outcome, in the narrow table. The second
/// is the 32-bit word with only that bit set.
pub(crate) const fn bit_tag(chunk: u32, word: u32) -> u32 {
    (0x80 + chunk) << 8 | word
}

/// The first word of a key in the table of vectors. The second is `chunk << 1 | side`.
pub(crate) const fn selector(field: u32, class: u32) -> u32 {
    field << 24 | class
}

/// The 64-bit words in a chunk of a vector. With an outcome they fill the largest value that a card has.
pub(crate) const CHUNK_WORDS: usize = 6;
