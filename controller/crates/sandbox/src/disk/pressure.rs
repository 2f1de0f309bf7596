//! Decides when the state's disk needs a look, and which sandboxes are filling it. Does no I/O.
//!
//! A sandbox is judged by its share of what the disk has just lost, never by its size. So on a disk that is low for another
//! reason, small writes stop no one.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
};

use sandboxd_archive::{DiskSpace, Supply};
use sandboxd_proto::daemon::LayerReport;

use super::MAX_WRITE_RATE;

/// Measuring begins at this many times the floor, so that sizes are known by the time that the disk is low.
const WATCH_FACTOR: u64 = 4;
/// A round is due once the disk has lost one part in this many of its free space.
const ROUND_PARTS: u64 = 4;
/// A disk with less than one part in this many of its floor may be full before the next round.
const URGENT_PARTS: u64 = 4;

#[derive(Clone, Copy)]
pub(super) enum Resource {
    Bytes,
    Inodes,
}

impl Resource {
    pub(super) fn supply(self, space: DiskSpace) -> Supply {
        match self {
            Self::Bytes => space.bytes,
            Self::Inodes => space.inodes,
        }
    }

    /// The fastest use that polling is meant to keep up with, per second.
    pub(super) fn max_rate(self) -> u64 {
        match self {
            Self::Bytes => MAX_WRITE_RATE,
            Self::Inodes => 200_000,
        }
    }

    /// Less growth than this never stops a sandbox.
    fn min_growth(self) -> u64 {
        match self {
            Self::Bytes => 256 << 10,
            Self::Inodes => 16,
        }
    }

    /// The total in a report, and its changed part.
    fn amounts(self, report: &LayerReport) -> (u64, u64) {
        match self {
            Self::Bytes => (report.bytes, report.changed_bytes),
            Self::Inodes => (report.entries, report.changed_entries),
        }
    }
}

/// Follows one resource through periods in which it falls. Each period ends with a round of measurements.
pub(super) struct Pressure {
    pub resource: Resource,
    /// When the period began.
    pub since_ms: i64,
    free_at_start: u64,
    free_at_last_round: u64,
    /// What each sandbox had when it was last measured, by its ID.
    totals: HashMap<String, u64>,
    /// The sandboxes that could not be measured in the last round.
    unmeasured: HashSet<String>,
}

impl Pressure {
    pub(super) fn new(resource: Resource) -> Self {
        Self {
            resource,
            since_ms: 0,
            free_at_start: 0,
            free_at_last_round: 0,
            totals: HashMap::new(),
            unmeasured: HashSet::new(),
        }
    }

    /// Takes note of a poll, and returns whether a round is due.
    pub(super) fn observe(&mut self, supply: Supply, now_ms: i64) -> bool {
        let Supply { free, floor } = supply;
        if free >= self.free_at_start || free >= floor * WATCH_FACTOR {
            self.free_at_start = free;
            self.since_ms = now_ms;
            // A sandbox may have deleted files, and its old total would hide that it writes them again.
            if free > self.free_at_last_round + self.free_at_last_round / ROUND_PARTS {
                self.totals.clear();
            }
            return false;
        }
        let step = self.free_at_start / ROUND_PARTS;
        self.free_at_start - free >= step.max(self.resource.min_growth())
    }

    /// Room from the reserve is no sign that a sandbox has deleted files, and whoever takes it causes another round.
    pub(super) fn add_released(&mut self, amount: u64) {
        self.free_at_start += amount;
        self.free_at_last_round += amount;
    }

    /// Ends the period at `supply`, with a round that began at `began_ms` and has left `free_now`. Returns the sandboxes to stop.
    ///
    /// `reports` has the sandboxes that ran in the period, with `None` for one that could not be measured.
    pub(super) fn conclude<'a>(
        &mut self,
        supply: Supply,
        free_now: u64,
        began_ms: i64,
        reports: &[(&'a str, Option<LayerReport>)],
    ) -> Vec<&'a str> {
        let loss = self.free_at_start.saturating_sub(supply.free);
        let is_urgent = free_now < supply.floor / URGENT_PARTS;
        let max_first_growth = if is_urgent {
            max_plausible_growth(self.free_at_start.saturating_sub(free_now), supply.floor)
        } else {
            0
        };
        // The totals may include what was written during the round, so no later growth could explain that loss. But a disk
        // that is all but full needs another round, for any sandbox that began to write during this one.
        self.free_at_start = if is_urgent { supply.free } else { free_now };
        self.free_at_last_round = self.free_at_start;
        self.since_ms = began_ms;
        let unmeasured_before = std::mem::take(&mut self.unmeasured);
        let mut growths = Vec::new();
        for (id, report) in reports {
            if report.is_none() {
                self.unmeasured.insert((*id).into());
            }
            let growth = match report {
                Some(report) => self.growth(id, report, max_first_growth),
                // That is just enough to be stopped, unless another sandbox explains the loss.
                None if unmeasured_before.contains(*id) => loss.div_ceil(2),
                None => 0,
            };
            growths.push((*id, growth));
        }
        if supply.free >= supply.floor {
            return Vec::new();
        }
        self.blame(growths, loss)
    }

    /// A changed file may have been large before, and only an earlier total can show that. So a sandbox's first measurement
    /// counts against it only if it is at most `max_first_growth`.
    fn growth(&mut self, id: &str, report: &LayerReport, max_first_growth: u64) -> u64 {
        let (total, changed) = self.resource.amounts(report);
        match self.totals.insert(id.into(), total) {
            Some(before) => changed.min(total.saturating_sub(before)),
            None if changed <= max_first_growth => changed,
            None => 0,
        }
    }

    /// Picks the sandboxes that grew most, until they explain most of the loss.
    fn blame<'a>(&self, mut growths: Vec<(&'a str, u64)>, loss: u64) -> Vec<&'a str> {
        let mut culprits = Vec::new();
        // No sandbox can have grown by more than the loss. Much more than that is a large file with a small change, so
        // among those that explain the whole loss, the closest to it comes first.
        growths.sort_by_key(|(_, growth)| (Reverse(loss.min(*growth)), *growth));
        for (_, growth) in &mut growths {
            *growth = loss.min(*growth);
        }
        let sum: u64 = growths.iter().map(|(_, growth)| growth).sum();
        if sum == 0 || sum < loss / 2 {
            return culprits;
        }
        let min_growth = self.resource.min_growth().max(growths[0].1 / 2);
        let mut unexplained = loss;
        for (id, growth) in growths {
            if growth < min_growth || unexplained <= loss / 4 {
                break;
            }
            unexplained = unexplained.saturating_sub(growth);
            culprits.push(id);
        }
        culprits
    }
}

/// The most that a sandbox can plausibly have written, if the disk has lost `loss` since the period began.
///
/// A period that began on a roomy disk can miss the start of a long write. On a low disk, rounds follow each loss.
fn max_plausible_growth(loss: u64, floor: u64) -> u64 {
    if loss >= floor { u64::MAX } else { 2 * loss }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn supply(free_mib: u64) -> Supply {
        Supply {
            free: free_mib * MIB,
            floor: 256 * MIB,
        }
    }

    fn starting_at(free_mib: u64) -> Pressure {
        let mut pressure = Pressure::new(Resource::Bytes);
        assert!(!pressure.observe(supply(free_mib), 0));
        pressure
    }

    /// Each sandbox has its name, its total and the changed part of that, in MiB.
    fn round<'a>(
        pressure: &mut Pressure,
        free_mib: u64,
        sandboxes: &[(&'a str, u64, u64)],
    ) -> Vec<&'a str> {
        assert!(pressure.observe(supply(free_mib), 0));
        let mut reports = Vec::new();
        for (name, total, changed) in sandboxes {
            let report = LayerReport {
                bytes: total * MIB,
                changed_bytes: changed * MIB,
                ..Default::default()
            };
            reports.push((*name, Some(report)));
        }
        pressure.conclude(supply(free_mib), free_mib * MIB, 0, &reports)
    }

    #[test]
    fn nothing_is_measured_on_a_roomy_disk_or_for_a_small_loss() {
        assert!(!starting_at(100_000).observe(supply(2000), 0));
        assert!(!starting_at(100).observe(supply(90), 0));
    }

    #[test]
    fn the_sandbox_that_grew_is_stopped_and_not_the_largest() {
        let sandboxes = [("large", 9000, 1), ("hog", 5000, 5000)];
        assert_eq!(round(&mut starting_at(5000), 0, &sandboxes), ["hog"]);
    }

    #[test]
    fn a_small_write_to_a_large_file_is_not_growth() {
        let mut pressure = starting_at(1100);
        let early = [("database", 9000, 9000), ("hog", 400, 400)];
        assert!(round(&mut pressure, 700, &early).is_empty());
        let late = [("database", 9001, 9001), ("hog", 900, 500)];
        assert_eq!(round(&mut pressure, 200, &late), ["hog"]);
    }

    #[test]
    fn a_first_measurement_stops_no_sandbox_while_there_is_time_for_a_second() {
        let mut pressure = starting_at(300);
        assert!(round(&mut pressure, 200, &[("database", 9000, 9000)]).is_empty());
        assert!(round(&mut pressure, 140, &[("database", 9001, 9001)]).is_empty());
        assert!(round(&mut pressure, 100, &[("hog", 40, 40)]).is_empty());
        assert_eq!(round(&mut pressure, 70, &[("hog", 70, 70)]), ["hog"]);
    }

    #[test]
    fn what_a_hog_writes_while_it_is_first_measured_still_counts() {
        let report = LayerReport {
            bytes: 900 * MIB,
            changed_bytes: 900 * MIB,
            ..Default::default()
        };
        let reports = [("hog", Some(report))];
        assert_eq!(
            starting_at(400).conclude(supply(250), 0, 0, &reports),
            ["hog"]
        );
        let mut pressure = starting_at(400);
        assert!(
            pressure
                .conclude(supply(250), 70 * MIB, 0, &reports)
                .is_empty()
        );
        assert_eq!(round(&mut pressure, 0, &[("hog", 970, 970)]), ["hog"]);
    }

    #[test]
    fn on_a_disk_that_is_all_but_full_a_large_file_is_not_blamed_for_a_small_loss() {
        assert!(round(&mut starting_at(8), 5, &[("database", 100, 100)]).is_empty());
        assert_eq!(round(&mut starting_at(8), 5, &[("hog", 3, 3)]), ["hog"]);
    }

    #[test]
    fn a_sandbox_that_extends_a_large_file_is_stopped_when_it_takes_the_reserve_too() {
        let mut pressure = starting_at(200);
        assert!(round(&mut pressure, 0, &[("hog", 1200, 1200)]).is_empty());
        pressure.add_released(16 * MIB);
        assert!(!pressure.observe(supply(16), 0));
        assert_eq!(round(&mut pressure, 0, &[("hog", 1216, 1216)]), ["hog"]);
    }

    #[test]
    fn no_sandbox_is_stopped_for_what_others_wrote() {
        assert!(round(&mut starting_at(300), 10, &[("small", 5000, 40)]).is_empty());
    }

    #[test]
    fn sandboxes_that_fill_the_disk_together_are_all_stopped() {
        let sandboxes = [("a", 110, 110), ("b", 100, 100), ("small", 5, 5)];
        assert_eq!(round(&mut starting_at(300), 0, &sandboxes), ["a", "b"]);
    }

    #[test]
    fn deleting_files_does_not_hide_writing_them_again() {
        let mut pressure = starting_at(5000);
        assert_eq!(round(&mut pressure, 0, &[("hog", 5000, 5000)]), ["hog"]);
        assert!(!pressure.observe(supply(5000), 0));
        assert_eq!(round(&mut pressure, 0, &[("hog", 5000, 5000)]), ["hog"]);
    }

    #[test]
    fn a_sandbox_that_cannot_be_measured_is_stopped_only_if_no_other_explains_the_loss() {
        let hog = LayerReport {
            bytes: 300 * MIB,
            changed_bytes: 300 * MIB,
            ..Default::default()
        };
        let reports = [("unknown", None), ("hog", Some(hog))];
        assert_eq!(
            starting_at(300).conclude(supply(0), 0, 0, &reports),
            ["hog"]
        );
        let mut pressure = starting_at(300);
        assert!(
            pressure
                .conclude(supply(200), 200 * MIB, 0, &reports[..1])
                .is_empty()
        );
        assert_eq!(
            pressure.conclude(supply(100), 100 * MIB, 0, &reports[..1]),
            ["unknown"]
        );
    }

    #[test]
    fn a_large_file_that_was_never_measured_does_not_take_the_blame_from_a_hog() {
        let sandboxes = [("database", 9000, 9000), ("hog", 300, 300)];
        assert_eq!(round(&mut starting_at(300), 0, &sandboxes), ["hog"]);
    }
}
