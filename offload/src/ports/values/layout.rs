//! Where each byte of a value lies, and the translation of entries in both directions.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::ports::store::{Store, StoreError};

/// How the values of one map are spread over maps that the card can hold.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ValueLayout {
    pub(super) value_size: u32,
    pub(super) is_array: bool,
    /// There is at least one. An entry exists if the first has it.
    pub(super) parts: Vec<Part>,
    pub(super) tables: Vec<Table>,
    /// The bytes of each field of the parts that is only added to.
    pub(super) counters: Vec<Range<u32>>,
    /// What global data starts as, up to its last byte that is not zero. Parts hold the difference from it, so
    /// that they start as zeros: for counters by subtraction, and for other bytes by exclusive or.
    #[serde(with = "hex")]
    pub(super) initial: Vec<u8>,
}

/// A map with the original's keys, and some of the words of its values.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Part {
    pub(super) map: String,
    pub(super) words: Vec<Word>,
}

/// Four bytes of a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Word {
    /// Those at this offset in the original.
    Bytes(u32),
    /// What has been added to the 64-bit counter at this offset since its entry was written.
    Added(u32),
    Padding,
}

/// A map with an entry for each cell of an array within a value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Table {
    pub(super) map: String,
    pub(super) bytes: Range<u32>,
    /// The bytes in each cell: 1, 2, 4 or 8.
    pub(super) cell: u32,
}

impl Table {
    pub(super) fn cells(&self) -> u32 {
        (self.bytes.end - self.bytes.start).div_ceil(self.cell)
    }
}

/// The little-endian number in some bytes, of which those past the end are zero.
pub(super) fn number_at(bytes: &[u8], range: Range<u32>) -> u64 {
    range.rfold(0, |number, index| number << 8 | u64::from(bytes.get(index as usize).copied().unwrap_or(0)))
}

fn set_number(bytes: &mut [u8], range: Range<u32>, number: u64) {
    let field = bytes.iter_mut().take(range.end as usize).skip(range.start as usize);
    field.zip(number.to_le_bytes()).for_each(|(byte, new)| *byte = new);
}

impl ValueLayout {
    pub(crate) fn map_names(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().map(|part| &*part.map).chain(self.tables.iter().map(|table| &*table.map))
    }

    /// Whether a layout that was read from a file can be used for values of this size.
    pub(crate) fn is_sound(&self, value_size: u32) -> bool {
        let is_inside = |bytes: &Range<u32>| bytes.start <= bytes.end && bytes.end <= value_size;
        self.value_size == value_size
            && self.counters.iter().all(|field| is_inside(field) && field.len() <= size_of::<u64>())
            && self.tables.iter().all(|table| is_inside(&table.bytes) && matches!(table.cell, 1 | 2 | 4 | 8))
    }

    /// Zeroes the bytes of an original value that lie in no map.
    pub(crate) fn clear_trimmed(&self, value: &mut [u8]) {
        let whole = value.to_vec();
        value.fill(0);
        let words = self.parts.iter().flat_map(|part| &part.words).filter_map(|word| match *word {
            Word::Bytes(offset) => Some(offset..self.value_size.min(offset + 4)),
            Word::Added(_) | Word::Padding => None,
        });
        for kept in words.chain(self.tables.iter().map(|table| table.bytes.clone())) {
            let kept = kept.start as usize..kept.end as usize;
            value[kept.clone()].copy_from_slice(&whole[kept]);
        }
    }

    /// The part that holds a byte of the original, and its offset there.
    pub(super) fn locate(&self, offset: u32) -> Option<(usize, u32)> {
        self.locate_word(Word::Bytes(offset & !3)).map(|(part, start)| (part, start + offset % 4))
    }

    pub(super) fn locate_word(&self, wanted: Word) -> Option<(usize, u32)> {
        let position = |part: &Part| part.words.iter().position(|&word| word == wanted);
        self.parts.iter().enumerate().find_map(|(index, part)| Some((index, 4 * position(part)? as u32)))
    }

    /// For an array, the cells of each entry follow those of the one before. For a hash table, the number of
    /// the cell follows the key.
    fn cell_key(&self, table: &Table, key: &[u8], cell: u32) -> Vec<u8> {
        if self.is_array {
            return (number_at(key, 0..4) as u32)
                .wrapping_mul(table.cells())
                .wrapping_add(cell)
                .to_le_bytes()
                .to_vec();
        }
        let padding = vec![0; key.len().next_multiple_of(4) - key.len()];
        [key, &padding, &cell.to_le_bytes()].concat()
    }

    fn cells<'a>(&'a self, key: &'a [u8]) -> impl Iterator<Item = (&'a Table, Vec<u8>, Range<u32>)> {
        self.tables.iter().flat_map(move |table| {
            let bytes = |cell| {
                table.bytes.start + cell * table.cell
                    ..table.bytes.end.min(table.bytes.start + (cell + 1) * table.cell)
            };
            (0..table.cells()).map(move |cell| (table, self.cell_key(table, key, cell), bytes(cell)))
        })
    }

    /// Turns an original value into its difference from the initial one, or back.
    fn rebase(&self, value: &mut [u8], apply: fn(u64, u64) -> u64) {
        let counts = Vec::from_iter(self.counters.iter().map(|field| number_at(value, field.clone())));
        value.iter_mut().zip(&self.initial).for_each(|(byte, initial)| *byte ^= initial);
        for (field, count) in self.counters.iter().zip(counts) {
            set_number(value, field.clone(), apply(count, number_at(&self.initial, field.clone())));
        }
    }

    /// The original value of a key. Bytes that were trimmed have their initial values.
    pub(crate) fn lookup(&self, store: &mut dyn Store, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        let (mut value, mut added) = (vec![0; self.value_size as usize], Vec::new());
        for part in &self.parts {
            let Some(stored) = store.lookup(&part.map, key)? else { return Ok(None) };
            for (word, start) in part.words.iter().zip((0..).step_by(4)) {
                let number = number_at(&stored, start..start + 4);
                match *word {
                    Word::Bytes(offset) => set_number(&mut value, offset..offset.saturating_add(4), number),
                    Word::Added(offset) => added.push((offset..offset.saturating_add(8), number)),
                    Word::Padding => {}
                }
            }
        }
        for (field, number) in added {
            let sum = number_at(&value, field.clone()).wrapping_add(number);
            set_number(&mut value, field, sum);
        }
        self.rebase(&mut value, u64::wrapping_add);
        for (table, cell_key, bytes) in self.cells(key) {
            let stored = store.lookup(&table.map, &cell_key)?.unwrap_or_default();
            set_number(&mut value, bytes, number_at(&stored, 0..table.cell));
        }
        Ok(Some(value))
    }

    /// Writes an entry. The first part comes last, so that no lookup finds a new entry before it is whole.
    pub(crate) fn update(&self, store: &mut dyn Store, key: &[u8], value: &[u8]) -> Result<(), StoreError> {
        for (table, cell_key, bytes) in self.cells(key) {
            store.update(
                &table.map,
                &cell_key,
                &number_at(value, bytes).to_le_bytes()[..table.cell as usize],
            )?;
        }
        let mut difference = value.to_vec();
        self.rebase(&mut difference, u64::wrapping_sub);
        let encode = |word: &Word| match *word {
            Word::Bytes(offset) => {
                (number_at(&difference, offset..offset.saturating_add(4)) as u32).to_le_bytes()
            }
            Word::Added(_) | Word::Padding => [0; 4],
        };
        for part in self.parts.iter().rev() {
            store.update(&part.map, key, &Vec::from_iter(part.words.iter().flat_map(encode)))?;
        }
        Ok(())
    }

    pub(crate) fn delete(&self, store: &mut dyn Store, key: &[u8]) -> Result<(), StoreError> {
        self.parts.iter().try_for_each(|part| store.delete(&part.map, key))?;
        self.cells(key).try_for_each(|(table, cell_key, _)| store.delete(&table.map, &cell_key))
    }

    pub(crate) fn keys(&self, store: &mut dyn Store) -> Result<Vec<Vec<u8>>, StoreError> {
        self.parts.first().map_or(Ok(Vec::new()), |part| store.keys(&part.map))
    }

    /// Gives global data its initial value, which its tables do not have when they are created.
    pub(crate) fn initialize(&self, store: &mut dyn Store) -> Result<(), StoreError> {
        if self.initial.is_empty() {
            return Ok(());
        }
        let mut value = self.initial.clone();
        value.resize(self.value_size as usize, 0);
        self.update(store, &[0; 4], &value)
    }
}
