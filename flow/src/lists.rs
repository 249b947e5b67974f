//! A list for each index, all in one allocation.

pub(crate) struct Lists<T> {
    /// List `n` is `items[bounds[n]..bounds[n + 1]]`.
    bounds: Vec<u32>,
    items: Vec<T>,
}

impl<T: Copy> Lists<T> {
    pub(crate) fn new(lists: impl IntoIterator<Item = impl IntoIterator<Item = T>>) -> Self {
        let (mut bounds, mut items) = (vec![0], Vec::new());
        for list in lists {
            items.extend(list);
            bounds.push(items.len() as u32);
        }
        Self { bounds, items }
    }

    /// Sorts items into `count` lists by the index that comes with each, keeping their order.
    pub(crate) fn group(count: usize, entries: impl Iterator<Item = (usize, T)> + Clone) -> Self {
        let mut bounds = vec![0; count + 1];
        for (list, _) in entries.clone() {
            bounds[list + 1] += 1;
        }
        for list in 0..count {
            bounds[list + 1] += bounds[list];
        }
        let mut items: Vec<T> = entries.clone().map(|(_, item)| item).collect();
        let mut free = bounds.clone();
        for (list, item) in entries {
            items[free[list] as usize] = item;
            free[list] += 1;
        }
        Self { bounds, items }
    }

    pub(crate) fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    /// An index past the end has an empty list.
    pub(crate) fn get(&self, list: usize) -> &[T] {
        match self.bounds.get(list..list + 2) {
            Some(&[start, end]) => &self.items[start as usize..end as usize],
            _ => &[],
        }
    }
}
