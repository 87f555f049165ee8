-- Show that a holder's body has ended, so that nobody is dropped in its favour any more.
--
-- KEYS[2..]  the lock keys
-- ARGV       the owner
-- Returns    1
clock()
for i = 2, #KEYS do finish(KEYS[i], ARGV[1]) end
return 1
