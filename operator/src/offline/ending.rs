//! What follows a job's end: its last figures, an Event, and in time its deletion.

use gleaner_crds::{OfflineInference, OfflineInferenceStatus};
use kube::Resource;

use crate::{
    cluster::Snapshot,
    writer::{self, Writer},
};

/// Fills in what is known only once the job is complete.
pub(super) fn complete_status(batch: &OfflineInference, status: &mut OfflineInferenceStatus) {
    let Some(end) = status.end().filter(|end| end.type_ == "Complete") else { return };
    status.completion_time = Some(end.last_transition_time.clone());
    status.rows_total = batch.spec.model.as_ref().map(|_| status.rows_done + status.rows_rejected);
}

/// Tells of the end that `status` is the first to show, or deletes a job whose time to live has passed.
pub(super) async fn follow_up(
    writer: &Writer,
    snapshot: &Snapshot,
    batch: &OfflineInference,
    status: &OfflineInferenceStatus,
) -> writer::Result {
    if let Some((is_warning, reason, note)) = event(batch, status) {
        writer.announce(&batch.object_ref(&()), is_warning, reason, note).await;
    }
    if has_expired(snapshot, batch) { writer.delete(batch).await } else { Ok(()) }
}

/// Goes by the stored status, so that the end is seen before the job goes, however short its time to live.
pub(super) fn has_expired(snapshot: &Snapshot, batch: &OfflineInference) -> bool {
    let end = batch.status.as_ref().and_then(OfflineInferenceStatus::end);
    let age = end.map(|end| snapshot.age(&end.last_transition_time).as_secs());
    age.zip(batch.spec.ttl_seconds_after_finished).is_some_and(|(age, ttl)| age >= ttl as u64)
}

/// Returns whether the Event is a warning, its reason and its note.
pub(super) fn event<'a>(
    batch: &OfflineInference,
    status: &'a OfflineInferenceStatus,
) -> Option<(bool, &'a str, String)> {
    let end = status.end().filter(|_| batch.status.as_ref().and_then(OfflineInferenceStatus::end).is_none())?;
    if end.type_ == "Failed" {
        return Some((true, &end.reason, end.message.clone()));
    }
    let OfflineInferenceStatus { rows_done, rows_rejected, rows_reused, shards, .. } = status;
    let reused = rows_reused.map(|rows| format!(", and {rows} reused from earlier jobs")).unwrap_or_default();
    let work = match batch.spec.model {
        Some(_) => format!("{rows_done} rows were answered, {rows_rejected} rejected{reused}"),
        None => format!("all {shards} shards succeeded"),
    };
    Some((false, "Completed", format!("{work}; the results are in {}", batch.spec.output.uri)))
}
