//! When a borrower must leave its node.

/// These facts describe a borrower that is on a node and is not terminating.
#[derive(Clone, Copy, Debug, Default)]
pub struct Borrower {
    pub does_node_lend: bool,
    /// The node's agent has given up on finding the borrower cores or memory.
    pub is_starved: bool,
    /// The namespace's allowance covers the borrower.
    pub is_admitted: bool,
    pub is_running: bool,
    /// The borrower's Job is about to stop it anyway.
    pub is_being_suspended: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    NodeStoppedLending,
    Starved,
    NotAdmitted,
}

impl Reason {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::NodeStoppedLending => "its node no longer lends",
            Self::Starved => "it has had no cores for too long, or its memory is needed",
            Self::NotAdmitted => "GleanerConfig does not let it borrow",
        }
    }
}

/// Returns why the borrower must leave, or `None` if it may stay.
pub fn reason(borrower: Borrower) -> Option<Reason> {
    match borrower {
        // An eviction would count as a failure, for which Kubernetes delays the Job's return.
        Borrower { is_being_suspended: true, .. } => None,
        Borrower { does_node_lend: false, .. } => Some(Reason::NodeStoppedLending),
        Borrower { is_starved: true, .. } => Some(Reason::Starved),
        // A borrower that has not started never will, and evicting it would only make its controller create another.
        Borrower { is_admitted: false, is_running: true, .. } => Some(Reason::NotAdmitted),
        _ => None,
    }
}

#[test]
fn a_borrower_is_evicted_only_when_that_can_help() {
    let content = Borrower { does_node_lend: true, is_admitted: true, is_running: true, ..Borrower::default() };
    let cases = [
        (content, None),
        (Borrower { does_node_lend: false, ..content }, Some(Reason::NodeStoppedLending)),
        (Borrower { does_node_lend: false, is_being_suspended: true, ..content }, None),
        (Borrower { is_starved: true, ..content }, Some(Reason::Starved)),
        (Borrower { is_admitted: false, ..content }, Some(Reason::NotAdmitted)),
        (Borrower { is_admitted: false, is_running: false, ..content }, None),
    ];
    for (borrower, expected) in cases {
        assert_eq!(reason(borrower), expected, "{borrower:?}");
    }
}
