//! Whether a node has memory to spare for borrowers.

/// Short below a twentieth of the total, and until a tenth is available again. That is well ahead
/// of the kubelet's evictions and of the kernel's.
pub fn is_short(available: u64, total: u64, was_short: bool) -> bool {
    available < total / if was_short { 10 } else { 20 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn does_not_flap() {
        assert!(is_short(4, 100, false) && !is_short(7, 100, false));
        assert!(is_short(7, 100, true) && !is_short(10, 100, true));
    }
}
