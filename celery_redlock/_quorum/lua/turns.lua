-- Shared by the scripts that give turns; it follows `rates.lua`.

-- The slot that a waiter could take now. Or nil, and the ms to wait if only time can change that.
local function slot_for(key, rows, waiter)
  local kind = kind_of(key)
  if kind == 'order' then return is_first(rows, waiter.since) and 0 or nil end
  if kind == 'rate' or kind == 'cooldown' then
    local number, wait = next_start(key, rows, waiter.limit, 0, waiter.slot)
    return number and waiter.slot, math.ceil(wait / 1000)
  end
  local slot = free_slot(rows, waiter.limit, 0)
  local pause = not slot and pause_in(rows)
  return slot, pause and pause.deadline - now + 1 or nil
end

-- Take the turn from a younger waiter. Age alone decides, so nodes that gave the turn to different
-- waiters come to agree, and two waiters that each need the other's key cannot block each other.
local function contest(key, rows, mine)
  local youngest = mine
  for _, row in ipairs(rows) do
    if row.kind == 't' and row.since + 0 > youngest.since + 0 then youngest = row end
  end
  if mine.kind == 'w' and youngest ~= mine and not slot_for(key, rows, mine) then
    youngest.kind = 'w'
    youngest.deadline = now + (is_backlog(youngest.owner) and BACKLOG_MS or PLACE_MS)
  end
end

-- Give turns to the oldest waiters while a slot is free. A waiter is "<channel> <serial>", and
-- one that nobody hears for is dead, unless it belongs to `caller`.
local function offer(key, rows, caller)
  while true do
    local oldest, index, since = nil, nil, math.huge
    for i, row in ipairs(rows) do
      if row.kind == 'w' and row.since + 0 < since then
        oldest, index, since = row, i, row.since + 0
      end
    end
    local slot = oldest and slot_for(key, rows, oldest)
    if not slot then return end
    if slot == 0 and kind_of(key) == 'lock' and redis.call('EXISTS', key) == 1 then return end
    local channel, serial = string.match(oldest.owner, '^(.*) (%d+)$')
    if redis.pcall('PUBLISH', channel, serial .. ' ' .. key) == 0 and channel ~= caller then
      table.remove(rows, index)
    else
      oldest.kind, oldest.deadline = 't', now + TURN_MS
      if slot ~= oldest.slot then oldest.slot, oldest.tail = slot, nil end
    end
  end
end

