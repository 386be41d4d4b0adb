"""Detect that a share of events stays above 1%, at any traffic rate."""

import msgspec

MAX_NORMAL_SHARE = 0.01
# A window closes once it has either pair of minimum event count and duration.
_WINDOW_SIZES = ((500, 15.0), (10, 3_600.0))
_MIN_AFFECTED_COUNT, _MIN_DURATION_SECONDS = 10, 60.0
_LARGE_AFFECTED_COUNT = 1_000  # So many need no duration. A guard reports a whole outage's drops at once.
_RECOVERY_SECONDS = 300.0


class EventCounts(msgspec.Struct):
    affected_count: int = 0
    event_count: int = 0  # It includes `affected_count`.
    seconds: float = 0.0

    @property
    def is_above_limit(self) -> bool:
        return self.affected_count > MAX_NORMAL_SHARE * self.event_count

    def add_counts(self, affected_count: int, event_count: int, seconds: float) -> None:
        self.affected_count += affected_count
        self.event_count += event_count
        self.seconds += seconds


class SustainedShare(msgspec.Struct):
    """An episode lasts from an affected event until a window closes at or below the limit."""

    window: EventCounts = msgspec.field(default_factory=EventCounts)
    episode: EventCounts = msgspec.field(default_factory=EventCounts)
    # The part of the episode up to its last affected event, and any time after that with no event at all.
    affected_seconds: float = 0.0
    is_latest_affected: bool = False
    normal_seconds: float = 0.0  # Of the consecutive normal windows.
    sustained: EventCounts | None = None  # The latest episode that was sustained, until it has recovered.

    def add_events(self, affected_count: int, event_count: int, seconds: float, span_seconds: float = 0.0) -> None:
        """Add a batch that ends `seconds` after the previous one. Its own events are spread over `span_seconds`."""
        is_in_episode = bool(self.episode.affected_count)
        if not (affected_count or is_in_episode or self.sustained):
            return
        counts = affected_count, event_count, seconds if is_in_episode or not affected_count else span_seconds
        self.window.add_counts(*counts)
        if affected_count or is_in_episode:
            self.episode.add_counts(*counts)
        if event_count:
            self.is_latest_affected = bool(affected_count)
        if self.is_latest_affected:
            self.affected_seconds = self.episode.seconds
        window, episode = self.window, self.episode
        is_full = any(window.event_count >= count and window.seconds >= duration for count, duration in _WINDOW_SIZES)
        is_long = episode.affected_count >= _MIN_AFFECTED_COUNT and self.affected_seconds >= _MIN_DURATION_SECONDS
        is_large = is_full and episode.affected_count >= _LARGE_AFFECTED_COUNT
        if window.is_above_limit and episode.is_above_limit and (is_long or is_large):
            self.sustained = msgspec.structs.replace(episode)
        if is_full:
            self._close_window()

    def _close_window(self) -> None:
        if self.window.is_above_limit:
            self.normal_seconds = 0.0
        else:
            self.episode, self.affected_seconds = EventCounts(), 0.0
            self.normal_seconds += self.window.seconds
            if self.normal_seconds >= _RECOVERY_SECONDS:
                self.sustained = None
        self.window = EventCounts()
