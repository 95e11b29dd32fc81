//! Why nothing is lent although the plan says to.

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Obstacle {
    #[error("{0}")]
    UnsupportedCgroups(String),
    #[error("no cgroup with a cpuset is named after the running training pod {0}")]
    UnknownLayout(String),
    #[error("{0}")]
    CgroupWriteFailed(String),
    #[error("another program keeps overruling {0}; stop it, or leave this node out of GleanerConfig's nodeSelector")]
    CpusetContention(String),
    #[error("less than a tenth of the node's memory is available")]
    MemoryShort,
    #[error("the kubelet has not said which CPUs are exclusive; check the chart's kubeletRoot")]
    KubeletUnreachable,
}

impl Obstacle {
    /// Returns the obstacle's name, for the `reason` of a status condition.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::UnsupportedCgroups(_) => "UnsupportedCgroups",
            Self::UnknownLayout(_) => "UnknownLayout",
            Self::CgroupWriteFailed(_) => "CgroupWriteFailed",
            Self::CpusetContention(_) => "CpusetContention",
            Self::MemoryShort => "MemoryShort",
            Self::KubeletUnreachable => "KubeletUnreachable",
        }
    }
}
