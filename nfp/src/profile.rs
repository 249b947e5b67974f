//! What one firmware offers: its addresses, limits and capabilities.
//!
//! A profile is a TOML document with a `version`. Whatever it leaves out is as in the default profile.

use serde::Deserialize;
use xdpfit_world::Room;

use crate::Address;

const FORMAT_VERSION: i64 = 1;

/// Why a text is not a profile.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ProfileError {
    /// It is not TOML, or has an unknown key or a value of the wrong type.
    #[error("{0}")]
    Syntax(#[from] toml::de::Error),
    /// It does not say which version of the format it is in.
    #[error("a profile must start with `version = {FORMAT_VERSION}`")]
    NoVersion,
    /// It is in a version of the format that this release does not know.
    #[error("this is a version {0} profile, and this release reads version {FORMAT_VERSION}")]
    Version(i64),
    /// No firmware could have these settings.
    #[error("{0}")]
    Impossible(&'static str),
}

/// One firmware's settings.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Profile {
    version: i64,
    /// What messages call it.
    pub name: String,
    /// Where the image is loaded.
    pub start: Address,
    /// Where a program branches when it has its verdict.
    pub done: Address,
    /// The longest image, in words.
    pub code_store: usize,
    /// The bytes of stack.
    pub stack_size: u32,
    /// How many bytes at the front of a packet a program can reach.
    pub inline_mtu: u32,
    /// The firmware's helpers.
    pub helpers: Helpers,
    /// What a program may do inline.
    pub capabilities: Capabilities,
    /// How far the start of a packet may move.
    pub adjust_head: HeadLimits,
    /// Which maps it can hold.
    pub maps: MapLimits,
    /// What sets the card's packet rate.
    pub rate: crate::rate::Card,
}

/// A routine in the firmware.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Helper {
    /// `bpf_map_lookup_elem`
    Lookup,
    /// `bpf_map_update_elem`
    Update,
    /// `bpf_map_delete_elem`
    Delete,
    /// `bpf_perf_event_output`
    EventOutput,
}

impl Helper {
    /// Every helper.
    pub const ALL: [Helper; 4] = [Helper::Lookup, Helper::Update, Helper::Delete, Helper::EventOutput];

    /// Its key in a profile.
    pub fn name(self) -> &'static str {
        match self {
            Helper::Lookup => "lookup",
            Helper::Update => "update",
            Helper::Delete => "delete",
            Helper::EventOutput => "event_output",
        }
    }
}

/// The address of each helper that the firmware has. A profile that has this table lists them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Helpers {
    lookup: Option<Address>,
    update: Option<Address>,
    delete: Option<Address>,
    event_output: Option<Address>,
}

impl Helpers {
    /// Where `helper` is, if the firmware has it.
    pub fn address(&self, helper: Helper) -> Option<Address> {
        match helper {
            Helper::Lookup => self.lookup,
            Helper::Update => self.update,
            Helper::Delete => self.delete,
            Helper::EventOutput => self.event_output,
        }
    }

    /// The helper at `address`.
    pub fn at(&self, address: Address) -> Option<Helper> {
        Helper::ALL.into_iter().find(|&helper| self.address(helper) == Some(address))
    }
}

/// The operations that need no helper, but do need the firmware's consent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Capabilities {
    /// `bpf_xdp_adjust_head`
    pub adjust_head: bool,
    /// `bpf_xdp_adjust_tail`
    pub adjust_tail: bool,
    /// `bpf_get_prandom_u32`
    pub prandom: bool,
    /// A store to `xdp_md.rx_queue_index`.
    pub queue_select: bool,
}

/// The room for `bpf_xdp_adjust_head`, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct HeadLimits {
    /// The lowest offset in its buffer at which a packet may start.
    pub min_offset: u32,
    /// The highest.
    pub max_offset: u32,
    /// A packet as it arrives can always grow at the front by this much.
    pub guaranteed_grow: u32,
    /// Its start can always move forward by this much, if it is long enough.
    pub guaranteed_shrink: u32,
}

/// The maps that the firmware can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct MapLimits {
    /// Whether it has hash maps.
    pub hash: bool,
    /// Whether it has arrays.
    pub array: bool,
    /// Whether a new array has its entries. If not, a lookup misses until the host has written the entry.
    pub creates_array_entries: bool,
    /// How many maps.
    pub max_maps: u32,
    /// How many entries over all maps.
    pub max_entries: u64,
    /// The bytes in a key.
    pub max_key_size: u32,
    /// The bytes in a value.
    pub max_value_size: u32,
    /// The bytes in a key and a value together, each rounded up to 8.
    pub max_entry_size: u32,
}

impl Default for Profile {
    /// CoreNIC's published limits, with every helper that the driver knows.
    fn default() -> Profile {
        Profile {
            version: FORMAT_VERSION,
            name: "default".to_owned(),
            start: Address(3072),
            done: Address(1),
            code_store: 2560,
            stack_size: 512,
            inline_mtu: 1888,
            helpers: Helpers {
                lookup: Some(Address(0x100)),
                update: Some(Address(0x200)),
                delete: Some(Address(0x300)),
                event_output: Some(Address(0x400)),
            },
            capabilities: Capabilities::default(),
            adjust_head: HeadLimits::default(),
            maps: MapLimits::default(),
            rate: crate::rate::Card::default(),
        }
    }
}

impl Default for Capabilities {
    fn default() -> Capabilities {
        Capabilities { adjust_head: true, adjust_tail: true, prandom: true, queue_select: true }
    }
}

impl Default for HeadLimits {
    fn default() -> HeadLimits {
        HeadLimits { min_offset: 44, max_offset: 248, guaranteed_grow: 84, guaranteed_shrink: 112 }
    }
}

impl Default for MapLimits {
    fn default() -> MapLimits {
        MapLimits {
            hash: true,
            array: true,
            creates_array_entries: true,
            max_maps: 128,
            max_entries: 2_048_000,
            max_key_size: 56,
            max_value_size: 56,
            max_entry_size: 64,
        }
    }
}

impl Profile {
    /// The names that [`Profile::built_in`] knows.
    pub const BUILT_IN: [&str; 2] = ["default", "corenic"];

    /// The built-in profile called `name`, in either letter case. `corenic` is the open firmware,
    /// whose only helper is the lookup, and which creates no array entries.
    pub fn built_in(name: &str) -> Option<Profile> {
        let default = Profile::default();
        match name.to_ascii_lowercase().as_str() {
            "default" => Some(default),
            "corenic" => {
                let helpers = Helpers { update: None, delete: None, event_output: None, ..default.helpers };
                let maps = MapLimits { creates_array_entries: false, ..default.maps };
                Some(Profile { name: "corenic".to_owned(), helpers, maps, ..default })
            }
            _ => None,
        }
    }

    /// Reads a profile. Unless it has a `name`, it is called "custom".
    pub fn from_toml(text: &str) -> Result<Profile, ProfileError> {
        /// Read on its own first, since a later version may have keys that this one refuses.
        #[derive(Deserialize)]
        struct Header {
            version: Option<i64>,
            name: Option<String>,
        }

        let header: Header = toml::from_str(text)?;
        match header.version {
            Some(FORMAT_VERSION) => {}
            Some(other) => return Err(ProfileError::Version(other)),
            None => return Err(ProfileError::NoVersion),
        }
        let profile =
            Profile { name: header.name.unwrap_or_else(|| "custom".to_owned()), ..toml::from_str(text)? };
        profile.impossibility().map_or(Ok(profile), |reason| Err(ProfileError::Impossible(reason)))
    }

    /// Where the firmware places a packet, and how far its ends may move.
    pub fn room(&self) -> Room {
        let head = &self.adjust_head;
        Room {
            arrival: head.max_offset.saturating_sub(head.guaranteed_shrink) as usize,
            min_start: head.min_offset as usize,
            max_start: head.max_offset as usize,
            max_end: None,
        }
    }

    /// The firmware's entry points: the done address, then the helpers.
    pub(crate) fn entry_points(&self) -> impl Iterator<Item = Address> {
        std::iter::once(self.done)
            .chain(Helper::ALL.into_iter().filter_map(|helper| self.helpers.address(helper)))
    }

    fn impossibility(&self) -> Option<&'static str> {
        let entries: Vec<Address> = self.entry_points().collect();
        let in_image =
            |entry: &Address| entry.offset_from(self.start).is_some_and(|offset| offset < self.code_store);
        let head = &self.adjust_head;
        let rules = [
            (self.name.chars().any(char::is_control), "`name` must not contain control characters"),
            (
                entries.iter().chain([&self.start]).any(|address| address.0 >= Address::LIMIT),
                "`start`, `done` and helper addresses must be below 16384",
            ),
            (!(1..=0xffff).contains(&self.code_store), "`code_store` must be from 1 to 65535 words"),
            (
                entries.iter().any(in_image),
                "`done` and the helpers must lie outside the program's code store",
            ),
            (
                entries.iter().enumerate().any(|(index, entry)| entries[..index].contains(entry)),
                "`done` and each helper must have addresses of their own",
            ),
            (
                !self.stack_size.is_multiple_of(64) || self.stack_size > 1024,
                "`stack_size` must be a multiple of 64, and at most 1024: a context's share of local memory",
            ),
            (self.inline_mtu > 0x3fff, "`inline_mtu` must be below 16384"),
            (self.rate.is_impossible(), "only the cycles in `rate` may be zero"),
            (head.max_offset > 0x1fff, "`adjust_head.max_offset` must be below 8192"),
            (
                u64::from(head.min_offset)
                    + u64::from(head.guaranteed_grow)
                    + u64::from(head.guaranteed_shrink)
                    > u64::from(head.max_offset),
                "the guaranteed room of `adjust_head` must fit between `min_offset` and `max_offset`",
            ),
        ];
        rules.into_iter().find_map(|(broken, reason)| broken.then_some(reason))
    }
}
