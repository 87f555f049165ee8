-- Hear which of a sequence's messages a worker could not find, and give up those that stay missing.
--
-- A message that moves from its queue to a worker or a backlog is missing for a moment. So it must
-- be missing at two looks, with no sign of it in between. A worker that has left or lost its
-- connection may have had it unseen at the first look, so both must come after that.
--
-- ARGV     the sequence's key and digest; ms until the next look; ms since a worker of the missing
--          messages' queues last left; then for each place its nonce, and ms for which it must have
--          been missing, or '' if it was found, or 'fetched' if it was found out of its queue and
--          may go back there
-- Returns  {the nonces that are given up, less those that a restart may have brought back}
clock()
redis.call('HDEL', state, '')  -- lets the writes through when out of memory
local key, digest, gone = ARGV[1], ARGV[2], {}
local returned = math.max(last_return(), now - ARGV[4])
for i = 5, #ARGV, 2 do
  local id = digest .. ARGV[i]
  local place, patience = read(id), tonumber(ARGV[i + 1])
  if patience and place and place.missing <= returned then place.missing = 0 end
  if not place or now - math.max(place.due, place.seen) < QUIET_MS then  -- it has just been seen
  elseif ARGV[i + 1] == 'fetched' then
    place.due, place.missing = now - QUIET_MS, 0
    write(id, place)
  elseif patience and place.missing > 0 and now - place.missing >= patience + QUIET_MS then
    remove(key, id)
    bury('copied ' .. id, 60000)  -- a node that gives it up a look later must not bring it back
    if is_older_than_the_server(place.ticket) then
      bury(id, DAY_MS)  -- or its successor's next attempt would bring it back
    else
      gone[#gone + 1] = ARGV[i]
    end
  elseif (place.missing > 0) ~= (patience ~= nil) then
    place.missing = patience and now or 0
    write(id, place)
  end
end
if members(digest, 1)[1] then check_in(key, digest, ARGV[3] + 0) end
return gone
