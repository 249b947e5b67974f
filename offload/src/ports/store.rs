//! The maps of a ported object as they really are, wherever they live.

/// Why an operation on a map failed.
pub type StoreError = Box<dyn std::error::Error + Send + Sync>;

/// Maps by their names in the ported object, with keys and values as bytes.
pub trait Store {
    /// The value of a key, if it has one.
    fn lookup(&mut self, map: &str, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError>;

    /// Adds or replaces an entry.
    fn update(&mut self, map: &str, key: &[u8], value: &[u8]) -> Result<(), StoreError>;

    /// Removes an entry of a hash table, if it is there.
    fn delete(&mut self, map: &str, key: &[u8]) -> Result<(), StoreError>;

    /// The key of every entry.
    fn keys(&mut self, map: &str) -> Result<Vec<Vec<u8>>, StoreError>;
}
