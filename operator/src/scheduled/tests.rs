use super::*;

/// The snapshot's time is 00:10, so 00:00 and 00:08 have passed. The minute of 00:08 has this number.
const DUE: &str = "s-31557608";

fn schedule(metadata: &str, fields: &str, status: &str) -> String {
    format!(
        "{{kind: ScheduledInference, status: {{{status}}},
          metadata: {{name: s, namespace: a, creationTimestamp: '2029-12-01T00:00:00Z', {metadata}}},
          spec: {{schedule: '0,8 * * * *', jobTemplate: {{metadata: {{labels: {{team: search}}}},
            spec: {{model: {{uri: 'hf://a/b'}}, input: {{uri: 's3://in'}}, output: {{uri: 's3://out'}}}}}}, {fields}}}}}"
    )
}

/// Returns the job of a minute after midnight. `end` is Complete, Failed, or neither.
fn child(minute: u32, end: &str) -> String {
    let time = format!("'2030-01-01T00:0{minute}:00Z'");
    format!(
        "{{kind: OfflineInference, spec: {{input: {{uri: 's3://in'}}, output: {{uri: 's3://out'}}}},
          metadata: {{name: j{minute}, namespace: a, creationTimestamp: {time},
            annotations: {{gleaner.dev/scheduled-time: {time}}}, ownerReferences: [{{uid: s, controller: true}}]}},
          status: {{conditions: [{{type: {end}, status: 'True', message: why, lastTransitionTime: {time}}}]}}}}"
    )
}

fn check<T>(documents: &[String], check: impl FnOnce(Decision) -> T) -> T {
    let snapshot = Snapshot::from_yaml(&documents.join("\n---\n"));
    check(decide(&snapshot, &snapshot.all.schedules[0]))
}

/// Returns the reason of Ready, and then the name of any new job.
fn outcome(documents: &[String]) -> String {
    check(documents, |it| it.ready.reason + &it.new_job.map(|job| format!(" {}", job.name_any())).unwrap_or_default())
}

#[test]
fn only_the_last_missed_time_gets_a_job_and_only_once() {
    check(&[schedule("", "", "")], |it| {
        let job = it.new_job.unwrap();
        assert_eq!((job.name_any().as_str(), job.spec.output.incremental), (DUE, Some(true)));
        assert_eq!(job.labels()["team"], "search");
        assert_eq!(it.status.next_schedule_time.unwrap().0.to_string(), "2030-01-01T01:00:00Z");
    });
    assert_eq!(outcome(&[schedule("", "", "lastScheduleTime: '2030-01-01T00:08:00Z'")]), "Scheduled");
    // The operator was killed before it could write the status.
    assert_eq!(outcome(&[schedule("", "", ""), child(8, "Complete")]), "Scheduled");
    assert_eq!(outcome(&[schedule("", "", "").replace("2029-12-01T00:00", "2030-01-01T00:09")]), "Scheduled");
}

#[test]
fn a_job_waits_for_the_last_one_and_for_its_workers() {
    let worker = |phase: &str| {
        let labels = "labels: {gleaner.dev/scheduled-inference: s}";
        format!("{{kind: Pod, metadata: {{name: p, namespace: a, {labels}}}, status: {{phase: {phase}}}}}")
    };
    assert_eq!(outcome(&[schedule("", "", ""), child(0, "Neither")]), "Delayed");
    assert_eq!(outcome(&[schedule("", "", ""), child(0, "Failed"), worker("Running")]), "Delayed");
    assert_eq!(outcome(&[schedule("", "", ""), child(0, "Failed"), worker("Failed")]), format!("Scheduled {DUE}"));
}

#[test]
fn a_deadline_a_suspension_and_a_mistake_each_start_nothing() {
    let with = |fields| outcome(&[schedule("", fields, "")]);
    assert_eq!(with("startingDeadlineSeconds: 120"), format!("Scheduled {DUE}"));
    let fields = ["startingDeadlineSeconds: 119", "suspend: true", "timeZone: Mars"];
    assert_eq!(fields.map(with), ["Missed", "Suspended", "InvalidSchedule"]);
}

#[test]
fn a_date_that_never_comes_is_searched_for_once_in_each_generation() {
    let never = |metadata, status: &str| schedule(metadata, "", status).replace("0,8 * * * *", "0 0 30 2 *");
    let message = check(&[never("", "")], |it| it.ready.message);
    let status = format!(
        "observedGeneration: 1, conditions: [{{type: Ready, status: 'False', reason: InvalidSchedule,
            message: '{message}', lastTransitionTime: '2030-01-01T00:05:00Z'}}]"
    );
    let known = |metadata| known_mistake(&Snapshot::from_yaml(&never(metadata, &status)).all.schedules[0]);
    assert_eq!(["generation: 1", "generation: 2"].map(known), [Some(message), None]);
}

#[test]
fn a_request_gets_one_job_in_its_turn() {
    let asked = |status| schedule("annotations: {gleaner.dev/run: now}", "suspend: true", status);
    assert_eq!(outcome(&[asked("lastRequest: earlier")]), "Suspended s-now");
    assert_eq!(outcome(&[asked("lastRequest: now")]), "Suspended");
    assert_eq!(outcome(&[asked(""), child(0, "Neither")]), "Delayed");
    let done = child(0, "Complete").replace("annotations: {", "annotations: {gleaner.dev/run: now, ");
    check(&[asked(""), done], |it| assert!(it.new_job.is_none() && it.status.last_request.unwrap() == "now"));
}

#[test]
fn the_oldest_finished_jobs_go_and_the_last_outcome_is_remembered() {
    let ends = ["Complete", "Failed", "Complete", "Complete", "Complete", "Failed", "Neither"];
    let jobs = (0..).zip(ends).map(|(minute, end)| child(minute, end));
    check(&Vec::from_iter(jobs.chain([schedule("", "", "")])), |it| {
        assert_eq!(Vec::from_iter(it.beyond_history.iter().map(|job| job.name_any())), ["j0", "j1"]);
        assert_eq!(it.last_job.unwrap().message, "j5 failed: why");
        assert_eq!(it.status.last_successful_time.unwrap().0.to_string(), "2030-01-01T00:04:00Z");
        assert_eq!(it.status.active.as_deref(), Some("j6"));
    });
    let remembered = "lastFailureTime: '2030-01-01T00:05:00Z', conditions: [{type: LastJobSucceeded, status: 'False',
        reason: Failed, message: gone, lastTransitionTime: '2030-01-01T00:05:00Z'}]";
    check(&[schedule("", "", remembered), child(4, "Complete")], |it| assert_eq!(it.last_job.unwrap().message, "gone"));
}
