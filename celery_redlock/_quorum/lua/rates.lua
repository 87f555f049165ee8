-- Shared by the scripts that ask whether a rate or an order allows a start; it follows `records.lua`.
local function pause_in(rows)
  for i, row in ipairs(rows) do
    if row.kind == 'z' then return row, i end
  end
end

local function logged(log, at)
  return string.sub(log, at, at + 11) + 0, string.sub(log, at + 12, at + LOGGED - 1) + 0
end

local function was_made(log, number)
  return math.floor(log.since / 2 ^ (log.slot - number)) % 2 == 1
end

-- The number of a rate's next start, from `first` on, and in how many µs it may be made. Or nil, the
-- µs to wait, and the last starter if the log is the reason. `lead` is how many µs the caller
-- takes from a grant to its start.
--
-- A node gives each number once, only when all that are `limit` or more below it have left the
-- window, and never that far below one that it has given. That rule too is about pairs, so it is
-- exact on a quorum. The lowest such number goes first, so that a split vote wastes none.
local function next_start(key, rows, limit, first, lead)
  local ahead = AHEAD + (lead or 0)
  local name = string.match(key, kind_of(key) == 'rate' and '^rate:(.*)@' or ':(.*)$', #state - 4)
  local pause = pause_in(load(string.sub(state, 1, -6) .. 'lock:' .. name))
  if pause then return nil, (pause.deadline - now + 1) * 1000 end
  local used, top, turns, opens, unmade, starter, log = {}, 0, 0, micros, false, nil, nil
  for _, row in ipairs(rows) do
    if row.kind == 't' then turns = turns + 1 end
    if row.kind == 'l' then log = row end
    if row.kind == 'l' or row.kind == 'p' then used[row.slot], top = true, math.max(top, row.slot) end
  end
  local function unused(from)
    while used[from] or (log and from < log.slot and was_made(log, from)) do from = from + 1 end
    return from
  end
  local number = unused(math.max(first, 1, top - math.min(limit, BITS) + 1))
  local bound = number
  for _ = 1, turns do bound = unused(bound + 1) end
  bound = bound - limit
  for _, row in ipairs(rows) do
    if row.kind == 'l' then
      local length = string.find(row.owner, ' ', 1, true) - 1
      for at = 1, length, LOGGED do
        local lowest, ends = logged(row.owner, at)
        if lowest > bound then break end
        if ends > opens then opens, starter = ends, '-' .. string.sub(row.owner, length + 1) end
      end
    elseif row.kind == 'p' and row.slot <= bound then
      opens, unmade = math.max(opens, micros + row.since), true
    elseif row.kind == 'h' and bound >= 0 then  -- a cooldown that version 0.1 began
      opens, starter = math.max(opens, row.deadline * 1000), row.owner
    end
  end
  if opens <= micros + ahead and not unmade and turns < limit then return number, opens - micros end
  return nil, math.max(opens - micros - ahead, opens > micros and 1 or AHEAD), starter
end

local function is_first(rows, ticket)
  for _, row in ipairs(rows) do
    if row.kind == 'g' then return ticket + 0 <= row.since + 0 end
  end
  return true
end

