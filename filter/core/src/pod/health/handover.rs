//! Passes what is wrong with a pod from one Router to the next.

use super::streak::Streak;
use super::{ENOUGH_FAILURES, Failure, Health, Moment, Source};
use crate::shared::SavedStreak;

pub fn save_streaks(health: &Health) -> Vec<SavedStreak> {
    let by_model = health.by_model.iter().map(|(model, streak)| (Some(model), streak));
    let all = std::iter::once((None, &health.streak)).chain(by_model);
    let save = |(model, streak): (Option<&String>, &Streak)| SavedStreak {
        model: model.cloned(),
        last_outcome: streak.failures.back().map(|failure| failure.outcome),
        cleared_by: streak.needs().into(),
        // The next Router cannot tell whose requests these were, so they alone must not make the pod failing.
        doubts: if streak.is_failing { 0 } else { streak.failures.len().min(ENOUGH_FAILURES - 1) as u32 },
    };
    all.filter(|(_, streak)| !streak.failures.is_empty()).map(save).collect()
}

pub fn restore_streak(health: &mut Health, moment: Moment, saved: SavedStreak) {
    let streak = match &saved.model {
        Some(model) => health.streak_of(model),
        None => Some(&mut health.streak),
    };
    let (Some(streak), Some(outcome)) = (streak, saved.last_outcome) else { return };
    let cleared_by = saved.cleared_by();
    *streak = Streak::default();
    if saved.doubts == 0 {
        return streak.presume_failing(moment, outcome, cleared_by);
    }
    // Earlier than the failures of a failing pod, which must still stand out among its peers.
    let at = moment.now.saturating_sub(1);
    let failure = Failure { at, sent_at: at, outcome, cleared_by, source: Source::default() };
    for _ in 0..saved.doubts {
        streak.push(failure);
    }
    streak.begin_rest(moment);
    health.record.note(failure);
}
