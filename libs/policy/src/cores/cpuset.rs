//! A set of logical CPUs, in the kernel's list notation (`0-3,8`).

use std::{fmt, ops, str::FromStr};

/// The limit is that of glibc's `cpu_set_t`.
pub const MAX_CPUS: usize = 1024;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CpuSet([u64; MAX_CPUS / 64]);

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not a list of CPUs below {MAX_CPUS}")]
pub struct ParseError(String);

impl CpuSet {
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|word| *word == 0)
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn contains(&self, cpu: usize) -> bool {
        self.0.get(cpu / 64).is_some_and(|word| word >> (cpu % 64) & 1 == 1)
    }

    pub fn insert(&mut self, cpu: usize) {
        if let Some(word) = self.0.get_mut(cpu / 64) {
            *word |= 1 << (cpu % 64);
        }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        // The fold has no branch, so that it is vectorised.
        self.0.iter().zip(&other.0).fold(0, |shared, (ours, theirs)| shared | (ours & theirs)) != 0
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        (*self - *other).is_empty()
    }

    /// Returns the set without the `other` CPUs, unless that would leave none.
    pub fn avoiding(self, other: Self) -> Self {
        if self.is_subset(&other) { self } else { self - other }
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> + use<> {
        self.0.into_iter().enumerate().flat_map(|(index, mut word)| {
            std::iter::from_fn(move || {
                let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
                word &= word - 1;
                Some(index * 64 + bit)
            })
        })
    }

    fn combine(self, other: Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        Self(std::array::from_fn(|index| operation(self.0[index], other.0[index])))
    }
}

/// CPUs from [`MAX_CPUS`] up are left out. A node that has them fails earlier, in parsing.
impl FromIterator<usize> for CpuSet {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        let mut set = Self::default();
        cpus.into_iter().for_each(|cpu| set.insert(cpu));
        set
    }
}

/// Collecting sets gives their union.
impl FromIterator<CpuSet> for CpuSet {
    fn from_iter<I: IntoIterator<Item = CpuSet>>(sets: I) -> Self {
        sets.into_iter().fold(Self::default(), |union, set| union | set)
    }
}

impl ops::BitOr for CpuSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.combine(other, |ours, theirs| ours | theirs)
    }
}

impl ops::BitAnd for CpuSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        self.combine(other, |ours, theirs| ours & theirs)
    }
}

impl ops::Sub for CpuSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, |ours, theirs| ours & !theirs)
    }
}

impl FromStr for CpuSet {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let first = first.parse::<usize>().ok()?;
            let last = last.parse::<usize>().ok()?;
            (first <= last && last < MAX_CPUS).then(|| (first..=last).collect::<Self>())
        };
        let parts = text.trim().split_terminator(',');
        parts.map(range).collect::<Option<Self>>().ok_or_else(|| ParseError(text.into()))
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut cpus = self.iter().peekable();
        let mut separator = "";
        while let Some(first) = cpus.next() {
            let mut last = first;
            while cpus.next_if_eq(&(last + 1)).is_some() {
                last += 1;
            }
            write!(f, "{separator}{first}")?;
            if last > first {
                write!(f, "-{last}")?;
            }
            separator = ",";
        }
        Ok(())
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{self}]")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prints_as_the_kernel_does() {
        for (text, printed) in [("0,1,2,5\n", "0-2,5"), ("62-65,1023", "62-65,1023"), ("3,1", "1,3"), ("\n", "")] {
            assert_eq!(text.parse::<CpuSet>().unwrap().to_string(), printed);
        }
    }

    #[test]
    fn refuses_what_is_not_a_list() {
        for text in ["3-1", "a", "1,,2", "0-1024", "-1"] {
            assert!(text.parse::<CpuSet>().is_err(), "{text}");
        }
    }
}
