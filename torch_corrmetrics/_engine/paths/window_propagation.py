"""Exact shortest paths across triangles, by window propagation.

A window is an interval of an edge whose points are all reached from one source in a straight line, once the faces
between them are unfolded into the plane. It propagates into each other face at its edge, and splits at the opposite
vertex. Paths change direction only at turning vertices, which become sources themselves. A window is dropped if a path
through a nearby vertex is shorter on all of it, and trimmed where an earlier window on its edge is shorter. With a
target, the queue is ordered as in A*.

Every candidate distance is the length of a real path, and a window relaxes the opposite vertex even if it does not
contain a straight line to it. Rounding may therefore drop a narrow window, but the error is then only the square of its
width. Each vertex also relaxes its edges, so no distance exceeds Dijkstra's.
"""

from heapq import heappop, heappush
from math import sqrt
from typing import NamedTuple

import numpy as np

from torch_corrmetrics._engine.paths.exact import NO_TARGET, TriangleTables
from torch_corrmetrics._engine.runtime.numba_runtime import kernel, subroutine

IMPROVEMENT_FACTOR = 1 - 1e-14  # a path counts as shorter only by more than the rounding error
# These three are relative to the lengths involved.
DOMINANCE_TOLERANCE = 1e-13  # a window that is dominated by less is kept
EQUALITY_TOLERANCE = 4e-15  # windows this close are duplicates
NEAR_SOURCE_DISTANCE = 1e-6
MIN_WINDOW_ANGLE = 1e-11  # radians, as seen from its source
MIN_SOURCE_HEIGHT = 1e-150  # a source on an edge is treated as just in front of it


class Window(NamedTuple):
    """The interval from `start` to `stop` along an edge, and its unfolded source.

    The source is at `source_x` along the edge and `source_height` in front of it, at the distance `source_distance`.
    """

    start: float
    stop: float
    source_x: float
    source_height: float
    source_distance: float


# An entry of the queue: a lower bound on its paths, then a side and its window, or ~v for the vertex v.
type Event = tuple[float, int, Window]


class WindowHistory(NamedTuple):
    """A ring buffer of the most recently propagated windows. Each has a serial number.

    Attributes:
        windows: `[capacity, 5]`, the fields of each window.
        previous_serials: for each window, the serial number of the previous one on its edge.
        latest_serials: for each edge, the serial number of its last window.
        serial_range: the first serial number of the current search, and the next unused one.
    """

    windows: np.ndarray
    previous_serials: np.ndarray
    latest_serials: np.ndarray
    serial_range: np.ndarray


@kernel
def search_exact_pairs(
    tables: TriangleTables,
    sources: np.ndarray,
    targets: np.ndarray,
    max_steps: int,
    distances: np.ndarray,
    is_cancelled: np.ndarray,
) -> np.ndarray:
    """Return each pair's distance. Consecutive pairs with one source get NaN once they have used `max_steps` in all.

    `distances` is `[n]` scratch space. After a last pair whose target is `NO_TARGET`, it holds that source's row.
    """
    pair_distances = np.empty(len(sources))
    if len(sources) == 0 or is_cancelled[0]:
        return pair_distances
    side_count = len(tables.side_edges)
    capacity = side_count + 2**16  # many times the windows that are propagated while the front advances by one edge
    history = WindowHistory(
        np.empty((capacity, 5)), np.empty(capacity, np.int64), np.zeros(side_count, np.int64), np.ones(2, np.int64)
    )
    remaining_steps = max_steps
    distances[:] = np.inf
    for pair in range(len(sources)):
        if pair > 0 and sources[pair] != sources[pair - 1]:
            remaining_steps = max_steps
        history.serial_range[0] = history.serial_range[1]
        remaining_steps, reached_vertices = _propagate_windows(
            tables, sources[pair], targets[pair], remaining_steps, distances, history, is_cancelled
        )
        pair_distances[pair] = distances[targets[pair]] if remaining_steps else np.nan
        if targets[pair] != NO_TARGET:
            for vertex in reached_vertices:
                distances[vertex] = np.inf
    return pair_distances


@kernel
def _propagate_windows(
    tables: TriangleTables,
    source: int,
    target: int,
    max_steps: int,
    distances: np.ndarray,
    history: WindowHistory,
    is_cancelled: np.ndarray,
) -> tuple[int, list[int]]:
    """Fill `distances` until the target's is final. Return the remaining steps, and the vertices that were reached."""
    points, corner_vertices, next_sides, side_edges, corner_offsets, vertex_corners, is_turning_vertex = tables
    queue = [(0.0, ~source, Window(0.0, 0.0, 0.0, 0.0, 0.0))]
    reached_vertices = [source]
    distances[source] = 0.0

    def relax_vertex(vertex: int, distance: float) -> None:
        if distance < IMPROVEMENT_FACTOR * distances[vertex]:
            if distances[vertex] == np.inf:
                reached_vertices.append(vertex)
            distances[vertex] = distance
            heuristic = 0.0 if target == NO_TARGET else _compute_straight_distance(points, vertex, target)
            heappush(queue, (distance + heuristic, ~vertex, Window(0.0, 0.0, 0.0, 0.0, distance)))

    def push_window(side: int, tail: int, head: int, length: float, window: Window) -> None:
        """Queue a window that is measured from the vertex `tail` toward the vertex `head`."""
        if target == NO_TARGET:
            bound = _compute_distance_at(window, _clamp_to_window(window, window.source_x))
        else:
            x, y = _unfold_vertex(points, tail, head, length, target)
            bound = _compute_distance_through(window, x, y)
        if target == NO_TARGET or bound < distances[target]:
            heappush(queue, (bound, side, window if tail < head else _mirror_window(window, length)))

    for remaining_steps in range(max_steps, 0, -1):
        if is_cancelled[0]:
            break
        if not queue or (target != NO_TARGET and queue[0][0] >= distances[target]):
            return remaining_steps, reached_vertices
        event = heappop(queue)
        _, entry_side, window = event

        if entry_side < 0:  # a vertex: relax its edges, and start windows if it is a source
            vertex = ~entry_side
            if window.source_distance > distances[vertex]:  # a shorter path was found after this event was queued
                continue
            for offset in range(corner_offsets[vertex], corner_offsets[vertex + 1]):
                side = vertex_corners[offset]
                tail_corner, head_corner = _get_side_corners(side)
                tail = corner_vertices[tail_corner]
                head = corner_vertices[head_corner]
                for neighbor in (tail, head):
                    relax_vertex(
                        neighbor, window.source_distance + _compute_straight_distance(points, vertex, neighbor)
                    )
                if (is_turning_vertex[vertex] or vertex == source) and next_sides[side] != side:
                    length = _compute_straight_distance(points, tail, head)
                    x, y = _unfold_vertex(points, tail, head, length, vertex)
                    new_window = Window(0.0, length, x, max(y, MIN_SOURCE_HEIGHT), window.source_distance)
                    push_window(side, tail, head, length, new_window)
            continue

        tail_corner, head_corner = _get_side_corners(entry_side)
        tail = corner_vertices[tail_corner]
        head = corner_vertices[head_corner]
        length = _compute_straight_distance(points, tail, head)
        if _is_dominated(window, length, distances[tail], distances[head]):
            continue
        window = _trim_and_record(event, side_edges[entry_side], history, queue)
        if not _is_wide(window):
            continue

        side = next_sides[entry_side]
        while side != entry_side:  # each other face at this edge
            apex = corner_vertices[side]
            tail_corner, head_corner = _get_side_corners(side)
            x, y = _unfold_vertex(points, tail, head, length, apex)
            relax_vertex(apex, _compute_distance_through(window, x, y))
            for near, far, exit_side in ((tail, head, head_corner), (head, tail, tail_corner)):
                parent = window if near == tail else _mirror_window(window, length)
                apex_x = x if near == tail else length - x
                if next_sides[exit_side] == exit_side or _find_crossing(parent, apex_x, y) <= parent.start:
                    continue
                child, exit_length = _project_window(parent, apex_x, y)
                # The path from the far vertex to the child's start crosses all of the child's paths.
                offset_x = length - child.start * apex_x / exit_length
                distance_via_far = distances[far] + _compute_norm(offset_x, child.start * y / exit_length)
                is_crossed = _is_shorter(distance_via_far, child, child.start, length + exit_length)
                is_dominated = is_crossed or _is_dominated(child, exit_length, distances[near], distances[apex])
                if _is_wide(child) and not is_dominated:
                    push_window(exit_side, near, apex, exit_length, child)
            side = next_sides[side]
    return 0, reached_vertices


@kernel
def _trim_and_record(event: Event, edge: int, history: WindowHistory, queue: list[Event]) -> Window:
    """Remove the parts of the event's window where an earlier one on its edge is as short, and record the rest.

    Without this, windows would double at each edge between coincident sheets, and circle a degenerate tube forever.
    If trimming leaves two pieces, the second is queued again.
    """
    bound, side, window = event
    windows, previous_serials, latest_serials, serial_range = history
    capacity = len(previous_serials)
    serial = latest_serials[edge]
    oldest_serial = max(serial_range[0], serial_range[1] - capacity)
    while serial >= oldest_serial:
        index = serial % capacity
        earlier = Window(windows[index, 0], windows[index, 1], windows[index, 2], windows[index, 3], windows[index, 4])
        serial = previous_serials[index]
        start = max(window.start, earlier.start)
        stop = min(window.stop, earlier.stop)
        if start < stop and _is_as_short(earlier, window, start, stop):
            before = Window(window.start, start, window.source_x, window.source_height, window.source_distance)
            after = Window(stop, window.stop, window.source_x, window.source_height, window.source_distance)
            window = before if _is_wide(before) else after
            if not _is_wide(window):
                return window
            if _is_wide(before) and _is_wide(after):
                heappush(queue, (bound, side, after))
    index = serial_range[1] % capacity
    for field in range(len(window)):
        windows[index, field] = window[field]
    previous_serials[index] = latest_serials[edge]
    latest_serials[edge] = serial_range[1]
    serial_range[1] += 1
    return window


@subroutine
def _project_window(window: Window, x: float, y: float) -> tuple[Window, float]:
    """Project a window onto the edge from its own edge's origin to the apex `(x, y)`. Also return its length."""
    length = _compute_norm(x, y)
    apex_crossing = _find_crossing(window, x, y)
    height = window.source_height

    def project_position(position: float) -> float:
        if position >= apex_crossing:
            return length
        return length * position * height / (apex_crossing * height + (apex_crossing - position) * y)

    source_x = (window.source_x * x - height * y) / length
    source_height = max((window.source_x * y + height * x) / length, MIN_SOURCE_HEIGHT)
    start = project_position(window.start)
    stop = project_position(window.stop)
    return Window(start, stop, source_x, source_height, window.source_distance), length


@subroutine
def _is_near_source(window: Window, position: float) -> bool:
    """Return whether a position is inside the window and very close to its source."""
    distance = _compute_norm(position - window.source_x, window.source_height)
    return window.start < position < window.stop and distance < NEAR_SOURCE_DISTANCE * window.stop


@subroutine
def _is_as_short(earlier: Window, window: Window, start: float, stop: float) -> bool:
    """Return whether the distances of `earlier` are at most those of `window` everywhere from `start` to `stop`."""
    # Their difference has its only extremum where the line through both sources meets the edge.
    numerator = earlier.source_x * window.source_height - window.source_x * earlier.source_height
    extremum = numerator / (window.source_height - earlier.source_height)
    tolerance = EQUALITY_TOLERANCE * (window.source_distance + abs(window.source_x) + window.source_height + stop)
    if _is_near_source(window, start) or _is_near_source(window, stop):
        tolerance = -tolerance  # a short piece there spans a wide angle of paths, which rounding must not drop
    for position in (start, stop, extremum if start < extremum < stop else start):
        if _compute_distance_at(earlier, position) > _compute_distance_at(window, position) + tolerance:
            return False
    return True


@subroutine
def _is_dominated(window: Window, length: float, tail_distance: float, head_distance: float) -> bool:
    """Return whether a path along the edge, from one of its ends, is shorter on the whole window."""
    if _is_shorter(tail_distance + window.stop, window, window.stop, length):
        return True
    return _is_shorter(head_distance + length - window.start, window, window.start, length)


@subroutine
def _is_shorter(distance: float, window: Window, position: float, face_size: float) -> bool:
    """Return whether `distance` is below the window's distance at `position` by more than the rounding error."""
    return distance + DOMINANCE_TOLERANCE * (distance + face_size) < _compute_distance_at(window, position)


@subroutine
def _is_wide(window: Window) -> bool:
    """Return whether the window spans more than `MIN_WINDOW_ANGLE`."""
    start, stop, x, height, _ = window
    return start < stop and (stop - start) * height > MIN_WINDOW_ANGLE * ((start - x) * (stop - x) + height * height)


@subroutine
def _mirror_window(window: Window, length: float) -> Window:
    """Return the same window, measured from the other end of its edge."""
    start = max(length - window.stop, 0.0)
    return Window(start, length - window.start, length - window.source_x, window.source_height, window.source_distance)


@subroutine
def _find_crossing(window: Window, x: float, y: float) -> float:
    """Return where the line from the source to the point `(x, y)` beyond the edge crosses the edge's line."""
    return window.source_x + (x - window.source_x) * (window.source_height / (window.source_height + y))


@subroutine
def _compute_distance_through(window: Window, x: float, y: float) -> float:
    """Return the length of the shortest path through the window to the point `(x, y)`."""
    position = _clamp_to_window(window, _find_crossing(window, x, y))
    return _compute_distance_at(window, position) + _compute_norm(x - position, y)


@subroutine
def _compute_distance_at(window: Window, position: float) -> float:
    return window.source_distance + _compute_norm(position - window.source_x, window.source_height)


@subroutine
def _clamp_to_window(window: Window, position: float) -> float:
    return min(max(position, window.start), window.stop)


@subroutine
def _compute_norm(x: float, y: float) -> float:
    return sqrt(x * x + y * y)


@subroutine
def _get_side_corners(side: int) -> tuple[int, int]:
    """Return the corners at the two ends of a side, with the lower vertex first."""
    index = side % 3
    first_corner = side - index
    return first_corner + (1 if index == 0 else 0), first_corner + (1 if index == 2 else 2)


@subroutine
def _subtract_points(points: np.ndarray, tail: int, head: int) -> tuple[float, float, float]:
    return points[head, 0] - points[tail, 0], points[head, 1] - points[tail, 1], points[head, 2] - points[tail, 2]


@subroutine
def _compute_straight_distance(points: np.ndarray, tail: int, head: int) -> float:
    x, y, z = _subtract_points(points, tail, head)
    return sqrt(x * x + y * y + z * z)


@subroutine
def _unfold_vertex(points: np.ndarray, tail: int, head: int, length: float, vertex: int) -> tuple[float, float]:
    """Return a vertex's position along the line from `tail` to `head`, and its distance from that line."""
    edge_x, edge_y, edge_z = _subtract_points(points, tail, head)
    x, y, z = _subtract_points(points, tail, vertex)
    cross_norm = sqrt((edge_y * z - edge_z * y) ** 2 + (edge_z * x - edge_x * z) ** 2 + (edge_x * y - edge_y * x) ** 2)
    return (edge_x * x + edge_y * y + edge_z * z) / length, cross_norm / length
