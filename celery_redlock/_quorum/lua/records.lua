-- Shared by the scripts that touch records; it is put in front of each.
--
-- KEYS[1] is the state hash. It has no TTL, so no volatile-* policy evicts it. Each lock key
-- names a field of it, the key's record, with one row for each holder or waiter:
--
--   <kind> <deadline> <since> <slot> <limit> <owner>
--
-- h  a holder                      r  a holder that a renewal has just put back
-- f  a holder whose body has ended x  a holder that an operator has told to stop
-- w  a waiter in the line          t  a waiter whose turn it is; it reserves a slot
-- k  a workflow, between its steps z  a pause
--
-- A rate's record counts starts by their numbers, which stand in <slot>. It may also have:
--
-- p  a start that is granted and not yet made; <since> is the period in µs
-- l  the log of starts. Its <owner> is "<items> <the last starter>", and an item is the first number
--    (12 digits) of some starts and the µs (16) at which they all have left the window. Its <slot> is
--    the highest number, and the bits of its <since> say which of the last ones were made
--
-- An order's record has waiters, whose limit is 0, and g, whose <since> is the first ticket.
--
-- A waiter whose serial is 0 is a backlog. Its workers do not ask again while they wait, so its
-- place lasts longer, and a turn that it does not use puts it last in line instead of out of it.
local state = KEYS[1]
local now, micros
local TURN_MS, PLACE_MS = 750, 5000  -- how long each lasts unless its waiter asks again
local BACKLOG_MS, YOUNGEST = 600000, '9000000000000000'
local SHARED, FOR_EVER, LOGGED, BITS = 1001, 3153600000000, 28, 46
-- A start is granted this many µs early, so that the hand-off costs a short period nothing.
local AHEAD = 5000

local function kind_of(key)
  return string.match(key, '^%a+', #state - 4)
end

local function is_backlog(owner)
  return string.sub(owner, -2) == ' 0'
end

local function step_back(row)
  row.kind, row.deadline, row.tail = 'w', now + BACKLOG_MS, nil
  if row.limit > 0 then row.since = YOUNGEST end  -- in an order it is a ticket
  return row
end

local function clock()
  local time = redis.call('TIME')
  now, micros = time[1] * 1000 + math.floor(time[2] / 1000), time[1] * 1000000 + time[2]
  return time
end

-- The live rows of a record. `tail` is the text from `since` on; whoever changes that drops it.
local function parse(text)
  local rows = {}
  for kind, deadline, tail, since, slot, limit, owner in
      string.gmatch(text or '', '(.) (%d+)( (%d+) (%d+) (%d+) ([^\n]*)\n)') do
    if deadline + 0 >= now then
      rows[#rows + 1] = {kind = kind, deadline = deadline, tail = tail, since = since,
                         slot = slot + 0, limit = limit + 0, owner = owner}
    elseif kind == 't' and is_backlog(owner) and deadline + BACKLOG_MS >= now then
      rows[#rows + 1] = step_back({since = since, slot = 0, limit = limit + 0, owner = owner})
    end
  end
  return rows
end

local function load(key)
  return parse(redis.call('HGET', state, key))
end

-- `was` is the record's text, if the caller has it: then only a change is written.
local function save(key, rows, was)
  local texts = {}
  for i, row in ipairs(rows) do
    local tail = row.tail
        or table.concat({'', row.since, row.slot, row.limit, row.owner .. '\n'}, ' ')
    texts[i] = row.kind .. ' ' .. row.deadline .. tail
  end
  local text = table.concat(texts)
  if text == was then return end
  if texts[1] then
    redis.call('HSET', state, key, text)
  else
    redis.call('HDEL', state, key)
  end
end

local function find(rows, owner)
  for i, row in ipairs(rows) do
    if row.owner == owner then return row, i end
  end
end

-- When this server first met the prefix. A restart or a promotion sets it anew.
local function birth()
  return tonumber(redis.call('HGET', state, 'born') or 0)
end

-- Whether a row is older than the server, and not renewed since. A snapshot or a lagging replica
-- may have brought it back after its release.
local function is_inherited(row, born, ttl)
  return row.since + 0 < born and (row.kind == 'k' or row.deadline - ttl < born)
end

-- The holder of slot 0 also sets the lock key, with NX and a TTL. Other slots have only their
-- rows: a script must declare its keys, and its caller cannot know which slots it will meet.
local function set(key, slot, owner, ttl)
  return slot > 0 or redis.call('SET', key, owner, 'NX', 'PX', ttl)
end

local function unset(key, row)
  if row.slot == 0 and redis.call('GET', key) == row.owner then redis.call('DEL', key) end
end

-- The first slot, counting from `first`, that someone with this limit may take.
-- Any two holders differ in slot, and each one's slot is below the other's limit. That rule is
-- about pairs, so any shared node enforces it, and it keeps the count within the least limit.
-- Readers all have the slot just above the highest limit.
local function free_slot(rows, limit, first, ignore_turns)
  local taken, capacity = {}, limit
  for _, row in ipairs(rows) do
    if row.kind ~= 'w' and not (ignore_turns and row.kind == 't') then
      if row.slot >= limit or (limit == SHARED and row.limit ~= SHARED) then return nil end
      taken[row.slot] = true
      capacity = math.min(capacity, row.limit)
    end
  end
  if limit == SHARED then return SHARED - 1 end
  for step = 0, capacity - 1 do
    local slot = (first + step) % capacity
    if not taken[slot] then return slot end
  end
end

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
-- µs to wait, and the last starter if the log is the reason.
--
-- A node gives each number once, only when all that are `limit` or more below it have left the
-- window, and never that far below one that it has given. That rule too is about pairs, so it is
-- exact on a quorum. The lowest such number goes first, so that a split vote wastes none.
local function next_start(key, rows, limit, first)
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
  if opens <= micros + AHEAD and not unmade and turns < limit then return number, opens - micros end
  return nil, math.max(opens - micros - AHEAD, opens > micros and 1 or AHEAD), starter
end

local function is_first(rows, ticket)
  for _, row in ipairs(rows) do
    if row.kind == 'g' then return ticket + 0 <= row.since + 0 end
  end
  return true
end

-- The slot that a waiter could take now. Or nil, and the ms to wait if only time can change that.
local function slot_for(key, rows, waiter)
  local kind = kind_of(key)
  if kind == 'order' then return is_first(rows, waiter.since) and 0 or nil end
  if kind == 'rate' or kind == 'cooldown' then
    local number, wait = next_start(key, rows, waiter.limit, 0)
    return number and 0, math.ceil(wait / 1000)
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

