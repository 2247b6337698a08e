//! Whether a pod or a pool has room for a request.

use crate::MILLISECOND;
use crate::pod::{Pod, PodState, Rank};
use crate::pool::View;

/// Whether a limit on the port as a whole is reached: the operator's, or the one that the pod has shown.
pub fn is_at_limit(view: View, pod: &Pod) -> bool {
    let most = view.settings.saturation.max_requests;
    (most > 0 && pod.requests() >= most) || view.state(pod) == PodState::Full
}

/// Whether a rank is at a limit of `saturation`.
pub fn is_saturated_at(view: View, pod: &Pod, rank: &Rank) -> bool {
    rank.is_saturated(&view.settings.saturation) || is_at_limit(view, pod)
}

/// Whether flow control may send a rank another request.
fn has_room_at(view: View, pod: &Pod, rank: &Rank) -> bool {
    let Some(flow) = &view.settings.flow_control else { return true };
    let limits = &view.settings.saturation;
    let has_queue =
        rank.is_queueing(limits) || rank.has_backlog_of(view.now, flow.max_backlog_ms * MILLISECOND);
    (!has_queue || view.needs_long_queue) && !rank.is_short_of_kv(limits) && !is_at_limit(view, pod)
}

/// Whether the pods that could take the asker's request are all saturated, in either stage.
pub fn is_saturated(view: View) -> bool {
    let limits = &view.settings.saturation;
    is_blocked(view, |pod| pod.ranks().iter().all(|rank| rank.is_saturated(limits)) || is_at_limit(view, pod))
}

/// Whether the queue may let the asker's request go.
pub fn has_room(view: View) -> bool {
    is_open(view) && !is_blocked(view, |pod| pod.ranks().iter().all(|rank| !has_room_at(view, pod, rank)))
}

/// Whether some pod can take the asker's request without a queue building up in it. The queue leaves pods that much
/// headroom.
pub fn has_headroom(view: View) -> bool {
    is_open(view) && !is_backed_up(view)
}

/// Whether requests queue up in all the pods that could take the asker's.
pub fn is_backed_up(view: View) -> bool {
    let limits = &view.settings.saturation;
    is_blocked(view, |pod| pod.ranks().iter().all(|rank| rank.is_queueing(limits)) || is_at_limit(view, pod))
}

/// Whether a queue lets anything go, given room.
pub fn is_open(view: View) -> bool {
    let waits_for_a_pod = view.settings.flow_control.as_ref().is_some_and(|flow| flow.hold_when_empty);
    let has_pod = if waits_for_a_pod { !view.is_down() } else { view.can_decode() };
    has_pod && view.now >= view.pool.lanes.opening.at
}

/// Whether all the pods that the asker's request could go to lack room, in either stage.
fn is_blocked(view: View, lacks_room: impl Fn(&Pod) -> bool) -> bool {
    is_stage_blocked(view, view.decoders(), &lacks_room)
        || is_stage_blocked(view, view.servers().filter(|pod| view.role(pod).prefill), &lacks_room)
}

/// Only the most trusted of a stage's pods count. A pod that fails at once always looks as if it had room.
fn is_stage_blocked<'a>(
    view: View,
    pods: impl Iterator<Item = &'a Pod>,
    lacks_room: impl Fn(&Pod) -> bool,
) -> bool {
    // For each kind of pod: `None` if there are none, or else whether all lack room.
    let (mut trusted, mut doubted, mut failing, mut absent) = (None, None, None, None);
    for pod in pods.filter(|pod| !pod.spec.is_cordoned) {
        let kind = match view.state(pod) {
            PodState::Ok | PodState::OnTrial { .. } | PodState::Full => &mut trusted,
            // Another client's failures must not have this one's requests shed.
            PodState::Doubted { is_hearsay: true, .. } => &mut trusted,
            PodState::Untried | PodState::Doubted { .. } => &mut doubted,
            PodState::Failing { .. } => &mut failing,
            // When no pod answers the controller, requests still go to them.
            PodState::Absent { .. } => &mut absent,
        };
        *kind.get_or_insert(true) &= lacks_room(pod);
        if trusted == Some(false) {
            return false;
        }
    }
    trusted.or(doubted).or(failing).or(absent).unwrap_or(false)
}
