//! Rendezvous hashing, by which routers that share no state send the same key to the same replica.

/// A key is an FNV-1a hash. Routers of two versions run side by side in a rollout, so it must never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(u64);

impl Default for Key {
    fn default() -> Self {
        Self(0xcbf2_9ce4_8422_2325)
    }
}

impl Key {
    pub fn of(part: impl AsRef<[u8]>) -> Self {
        Self::default().and(part)
    }

    /// Returns the key of what this one stands for, followed by `part`.
    pub fn and(self, part: impl AsRef<[u8]>) -> Self {
        // No text contains the byte that ends a part.
        let bytes = part.as_ref().iter().chain(&[0xff]);
        Self(bytes.fold(self.0, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)))
    }

    /// Returns a replica's weight for this key. The heaviest is the key's home, so when a replica comes or goes, only
    /// its own keys move.
    pub(super) fn weight(self, replica: Key) -> u64 {
        mix(mix(self.0) ^ replica.0)
    }
}

/// Spreads each bit over all the others, as SplitMix64's finaliser does.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}
