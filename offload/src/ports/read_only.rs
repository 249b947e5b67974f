//! Read-only data is frozen into the code while a function is lifted. A table that would take too many words
//! that way becomes an array instead, by the port of [`values`](super::values).

use xdpfit_bpf::MapDef;

use super::usage::{Access, Usage};
use crate::lift::FROZEN_SPAN;

/// About what one case of a frozen table costs.
const WORDS_PER_CASE: usize = 4;

/// Whether it is a section of the compiler's own constants, of which user space knows nothing.
pub(super) fn is_literal_pool(def: &MapDef) -> bool {
    def.is_global_data() && [".rodata.cst", ".rodata.str"].iter().any(|prefix| def.name.starts_with(prefix))
}

/// `usage` has only the loads that are not at one fixed offset.
pub(super) fn can_be_frozen(data: &[u8], usage: &Usage, code_store: usize) -> bool {
    let words = usage.accesses.iter().map(|access| WORDS_PER_CASE * cases(data, access)).sum::<usize>();
    data.len() as u64 <= FROZEN_SPAN
        && words <= code_store * 3 / 4
        && usage.accesses.iter().all(|access| !access.is_mixed)
}

/// How often the word that a load reaches differs from the one before.
fn cases(data: &[u8], access: &Access) -> usize {
    let word_at =
        |offset: i64| data.get(usize::try_from(offset & !3).ok()?..)?.get(..access.bytes.max(4) as usize);
    let mut words = Vec::from_iter(access.offsets.iter().map(word_at));
    if words.len() > 4096 {
        return words.len();
    }
    words.dedup();
    words.len()
}
