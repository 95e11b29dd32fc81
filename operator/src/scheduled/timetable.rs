//! The times that a cron schedule names in a time zone.

use chrono::DateTime;
use chrono_tz::Tz;
use croner::{
    Cron,
    parser::{CronParser, Seconds, Year},
};
use k8s_openapi::jiff::Timestamp;

/// These two times of a schedule lie on either side of some moment.
#[derive(Debug, PartialEq)]
pub struct Times {
    /// This may be the moment itself.
    pub last: Option<Timestamp>,
    pub next: Timestamp,
}

/// Returns the schedule's times around `now`, or a message that names the field at fault.
pub fn around(now: Timestamp, schedule: &str, time_zone: &str) -> Result<Times, String> {
    let zone: Tz = time_zone.parse().map_err(|_| {
        format!("spec.timeZone {time_zone:?} is not in the tz database; write a name such as Europe/Berlin or UTC")
    })?;
    let cron = parse(schedule).map_err(|error| format!("spec.schedule {schedule:?} is not valid: {error}"))?;
    let now = DateTime::from_timestamp(now.as_second(), 0).unwrap_or_default().with_timezone(&zone);
    let timestamp = |time: DateTime<Tz>| Timestamp::from_second(time.timestamp()).ok();
    let next = cron.find_next_occurrence(&now, false).ok().and_then(timestamp);
    let next = next.ok_or_else(|| format!("spec.schedule {schedule:?} names a date that never comes"))?;
    Ok(Times { last: cron.find_previous_occurrence(&now, true).ok().and_then(timestamp), next })
}

/// Parses a schedule as a CronJob would, which allows steps such as `5/15`.
fn parse(schedule: &str) -> Result<Cron, croner::errors::CronError> {
    let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).sloppy_ranges(true).build();
    parser.parse(if schedule == "@midnight" { "@daily" } else { schedule })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Returns each time that becomes due over two days, for an operator that looks every five minutes.
    fn due(schedule: &str, zone: &str, from: &str) -> Vec<String> {
        let mut latest: Timestamp = format!("{from}T12:00:00Z").parse().unwrap();
        let start = latest;
        let mut due = Vec::new();
        for now in (0..2 * 24 * 12).map(|step| start + Duration::from_mins(5 * step)) {
            let Times { last, next } = around(now, schedule, zone).unwrap();
            assert!(last <= Some(now) && now < next);
            if let Some(last) = last.filter(|last| *last > latest) {
                latest = last;
                due.push(last.strftime("%d %H:%M").to_string());
            }
        }
        due
    }

    #[test]
    fn a_nightly_job_runs_once_on_the_nights_when_the_clocks_change() {
        assert_eq!(due("30 2 * * *", "Europe/Berlin", "2030-03-30"), ["31 01:00", "01 00:30"]);
        assert_eq!(due("30 2 * * *", "Europe/Berlin", "2030-10-26"), ["27 00:30", "28 01:30"]);
        assert_eq!(due("@hourly", "Europe/Berlin", "2030-10-26").len(), 47);
    }

    #[test]
    fn a_cron_jobs_schedules_mean_the_same() {
        assert_eq!(due("@midnight", "Asia/Kolkata", "2030-01-01"), ["01 18:30", "02 18:30"]);
        assert_eq!(due("5/30 3 ? jan WED", "UTC", "2030-01-01"), ["02 03:05", "02 03:35"]);
        // Either the day of the month or that of the week is enough.
        assert_eq!(due("0 0 5 * 0", "UTC", "2030-01-04"), ["05 00:00", "06 00:00"]);
    }

    #[test]
    fn a_mistake_names_its_field() {
        let error = |schedule, zone| around(Timestamp::UNIX_EPOCH, schedule, zone).unwrap_err();
        assert!(error("0 2 * * *", "Berlin").starts_with("spec.timeZone \"Berlin\""));
        assert!(error("0 24 * * *", "UTC").starts_with("spec.schedule \"0 24 * * *\" is not valid"));
        assert!(error("0 0 30 2 *", "UTC").ends_with("never comes"));
    }
}
