"""The worker's main process: following each message, and the backlogs of its queues."""
