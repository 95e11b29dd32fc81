//! What follows a job's end: its last figures, an Event, and in time its deletion.

use gleaner_crds::{OfflineInference, OfflineInferenceStatus};

use crate::cluster::Snapshot;

/// Fills in what is known only once the job is complete.
pub(super) fn complete_status(batch: &OfflineInference, status: &mut OfflineInferenceStatus) {
    let Some(end) = status.end().filter(|end| end.type_ == "Complete") else { return };
    status.completion_time = Some(end.last_transition_time.clone());
    status.rows_total = batch.spec.model.as_ref().map(|_| status.rows_done + status.rows_rejected);
}

/// Returns true if the job's time to live has passed. It goes by the stored status, so that the end is always seen.
pub(super) fn has_expired(snapshot: &Snapshot, batch: &OfflineInference) -> bool {
    let end = batch.status.as_ref().and_then(OfflineInferenceStatus::end);
    let age = end.map(|end| snapshot.age(&end.last_transition_time).as_secs());
    age.zip(batch.spec.ttl_seconds_after_finished).is_some_and(|(age, ttl)| age >= ttl as u64)
}

/// Returns the Event for an end that `status` is the first to show: whether it is a warning, its reason and its note.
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a job that completed ten minutes ago.
    fn completed(fields: &str) -> Snapshot {
        Snapshot::from_yaml(&format!(
            "{{kind: OfflineInference, metadata: {{name: b, namespace: a}},
              spec: {{model: {{uri: 'hf://a/b'}}, input: {{uri: 's3://in'}}, output: {{uri: 's3://out'}}, {fields}}},
              status: {{rowsDone: 7, rowsRejected: 1, rowsTotal: 20, rowsReused: 90,
                conditions: [{{type: Complete, status: 'True', lastTransitionTime: '2030-01-01T00:00:00Z'}}]}}}}"
        ))
    }

    #[test]
    fn an_end_is_told_once_with_its_exact_figures() {
        let mut batch = completed("").all.batches[0].as_ref().clone();
        let mut status = batch.status.clone().unwrap();
        complete_status(&batch, &mut status);
        assert_eq!(status.rows_total, Some(8));
        assert_eq!(status.completion_time.as_ref(), Some(&status.conditions[0].last_transition_time));
        assert_eq!(event(&batch, &status), None);
        batch.status = None;
        let note = "7 rows were answered, 1 rejected, and 90 reused from earlier jobs; the results are in s3://out";
        assert_eq!(event(&batch, &status), Some((false, "Completed", note.into())));
    }

    #[test]
    fn a_job_expires_only_after_its_time_to_live() {
        let snapshots = ["", "ttlSecondsAfterFinished: 601", "ttlSecondsAfterFinished: 600"].map(completed);
        assert_eq!(snapshots.map(|it| has_expired(&it, &it.all.batches[0])), [false, false, true]);
    }
}
