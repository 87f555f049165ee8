-- As much of Redis as the library's scripts use, with its conversions between Lua and replies.
-- A database is {strings = {}, expiries = {}, hashes = {}}. Only strings expire.
local db, micros
local commands, scripts = {}, {}

local function get(key)
  local expiry = db.expiries[key]
  if expiry and math.floor(micros / 1000) > expiry then
    db.strings[key], db.expiries[key] = nil, nil
  end
  return db.strings[key] or false
end

local function text(value)
  if type(value) == 'number' then return string.format('%.17g', value) end
  assert(type(value) == 'string', 'command arguments must be strings or integers')
  return value
end

local function after(ms)
  assert(string.match(text(ms), '^[1-9]%d*$'), 'invalid expire time')
  return math.floor(micros / 1000) + ms
end

function commands.TIME()
  return {text(math.floor(micros / 1e6)), text(micros % 1e6)}
end

commands.GET = get

function commands.SET(key, value, ...)
  local options, old, expiry, blocked, wants_old = {...}, get(key), nil, false, false
  local i = 1
  while options[i] do
    local option = string.upper(options[i])
    if option == 'NX' then blocked = old
    elseif option == 'XX' then blocked = not old
    elseif option == 'GET' then wants_old = true
    elseif option == 'PX' then expiry, i = after(options[i + 1]), i + 1
    else error('the simulation lacks SET ' .. option) end
    i = i + 1
  end
  if not blocked then db.strings[key], db.expiries[key] = text(value), expiry end
  if wants_old then return old end
  return not blocked and {ok = 'OK'}
end

function commands.EXISTS(...)
  local count = 0
  for _, key in ipairs({...}) do
    if get(key) or db.hashes[key] then count = count + 1 end
  end
  return count
end

function commands.DEL(...)
  local count = commands.EXISTS(...)
  for _, key in ipairs({...}) do
    db.strings[key], db.expiries[key], db.hashes[key] = nil, nil, nil
  end
  return count
end

function commands.PEXPIRE(key, ms)
  assert(not db.hashes[key], 'the simulation lacks hashes that expire')
  if not get(key) then return 0 end
  db.expiries[key] = after(ms)
  return 1
end

function commands.PTTL(key)
  if commands.EXISTS(key) == 0 then return -2 end
  return db.expiries[key] and db.expiries[key] - math.floor(micros / 1000) or -1
end

function commands.HGET(key, field)
  local hash = db.hashes[key]
  return hash and hash[field] or false
end

function commands.HEXISTS(key, field)
  return commands.HGET(key, field) and 1 or 0
end

function commands.HMGET(key, ...)
  local values = {...}
  for i = 1, #values do values[i] = commands.HGET(key, values[i]) end
  return values
end

function commands.HSET(key, ...)
  local hash, items, added = db.hashes[key] or {}, {...}, 0
  db.hashes[key] = hash
  for i = 1, #items, 2 do
    if not hash[items[i]] then added = added + 1 end
    hash[items[i]] = text(items[i + 1])
  end
  return added
end

function commands.HSETNX(key, field, value)
  return commands.HGET(key, field) and 0 or commands.HSET(key, field, value)
end

function commands.HDEL(key, ...)
  local hash, removed = db.hashes[key] or {}, 0
  for _, field in ipairs({...}) do
    if hash[field] then hash[field], removed = nil, removed + 1 end
  end
  if not next(hash) then db.hashes[key] = nil end
  return removed
end

-- One page, as Redis gives for a small hash.
function commands.HSCAN(key)
  local fields, page = {}, {}
  for field in pairs(db.hashes[key] or {}) do fields[#fields + 1] = field end
  table.sort(fields)
  for i, field in ipairs(fields) do page[2 * i - 1], page[2 * i] = field, db.hashes[key][field] end
  return {'0', page}
end

-- Nobody subscribes.
function commands.PUBLISH() return 0 end

local function call(name, ...)
  local command = commands[name] or commands[string.upper(name)]
  return (command or error('the simulation lacks ' .. name))(...)
end

-- No command here fails unless a script misuses it, and `pcall` must not hide that.
redis = {call = call, pcall = call, error_reply = function(message) return {err = message} end}

local function copy(value)
  if type(value) ~= 'table' then return value end
  local result = {}
  for key, item in pairs(value) do result[key] = copy(item) end
  return result
end

local server = {copy = copy}

function server.empty()
  return {strings = {}, expiries = {}, hashes = {}}
end

function server.load(sha, source)
  scripts[sha] = assert(loadstring((string.gsub(source, '^#!', '--'))))
end

-- Read a packed command, once for all nodes.
function server.parse(packed)
  local words, at = {}, string.find(packed, '\n', 1, true) + 1
  while at <= #packed do
    local _, last, length = string.find(packed, '^%$(%d+)\r\n', at)
    words[#words + 1] = string.sub(packed, last + 1, last + length)
    at = last + length + 3
  end
  if words[1] ~= 'EVALSHA' then return {script = function() return call(unpack(words)) end} end
  local last_key = 3 + words[3]
  return {script = assert(scripts[words[2]], 'NOSCRIPT'),
          keys = {unpack(words, 4, last_key)}, args = {unpack(words, last_key + 1)}}
end

function server.execute(database, time, command)
  db, micros, KEYS, ARGV = database, time, command.keys, command.args
  return command.script()
end

function server.evict(database)
  for key in pairs(database.expiries) do database.strings[key] = nil end
  database.expiries = {}
end

-- Every live key and every hash field.
function server.names(database, time)
  db, micros = database, time
  local names = {}
  for key in pairs(copy(db.strings)) do
    if get(key) then names[#names + 1] = key end
  end
  for _, hash in pairs(db.hashes) do
    for field in pairs(hash) do names[#names + 1] = field end
  end
  table.sort(names)
  return names
end

return server
