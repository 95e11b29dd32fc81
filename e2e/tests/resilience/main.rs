//! Services, batch jobs and training while things are taken away. `make test-resilience` runs these one at a time.

mod nightly;
mod offline;
mod online;
mod s3;
mod training;

use gleaner_e2e::{
    cluster::in_namespace,
    lender::{set_cores_kept, start as start_lender},
};
