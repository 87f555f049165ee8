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
-- There, the <slot> of a backlog is its lead: the µs that its calls take from a grant to their start.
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
        or string.format(' %.0f %.0f %d ', row.since, row.slot, row.limit) .. row.owner .. '\n'
    texts[i] = string.format('%s %.0f', row.kind, row.deadline) .. tail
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

