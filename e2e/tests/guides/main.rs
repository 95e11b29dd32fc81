//! The pages of `docs/guides`, followed as they are written. `make test-guides` runs these one at a time.

mod lend_cores;
mod vllm_energy;
