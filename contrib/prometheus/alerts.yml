groups:
  - name: git-throttle
    rules:
      - alert: GitThrottleRefusing
        expr: sum by (instance, pool) (increase(git_throttle_refused_total{reason=~"queue_full|timeout"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Git clients are being refused; see `git-throttle top`."}
      - alert: GitThrottleLongWaits
        expr: git_throttle_longest_wait_seconds > 60
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Git clients wait for over a minute; see `git-throttle top`."}
      - alert: GitThrottleUnprotected
        expr: increase(git_throttle_unthrottled_total[10m]) > 0
        labels: {severity: critical}
        annotations: {summary: "Git runs unthrottled; see `git-throttle doctor`."}
      - alert: GitThrottlePoolUnusable
        expr: git_throttle_pool_usable == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "The pool cannot be used; see `git-throttle doctor`."}
      - alert: GitThrottlePaused
        expr: git_throttle_paused == 1
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "Git has been paused for 15 minutes; `git-throttle resume` ends it."}
      - alert: GitThrottleBlocking
        expr: git_throttle_blocks > 0
        for: 24h
        labels: {severity: warning}
        annotations: {summary: "Something has been blocked for a day; see `git-throttle status`."}
      - alert: GitThrottleConfigFault
        expr: git_throttle_config_faults > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The config file has a fault; see `git-throttle config`."}
      - alert: GitThrottleNotProtected
        expr: git_throttle_protected == 0 and on (instance) git_throttle_mode_info{mode="enforce"}
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "A git server is not protected; see `git-throttle doctor`."}
      - alert: GitThrottleWayRound
        expr: git_throttle_ways_round > 0
        labels: {severity: warning}
        annotations: {summary: "Some requests go round git-throttle; see `git-throttle doctor`."}
      - alert: GitThrottleOff
        expr: git_throttle_mode_info{mode="off"} == 1
        for: 30m
        labels: {severity: critical}
        annotations: {summary: "The mode has been off for half an hour; `git-throttle mode enforce` switches it on."}
      - alert: GitThrottleMetricsStale
        expr: time() - git_throttle_timestamp_seconds > 600
        labels: {severity: warning}
        annotations: {summary: "The metrics are over ten minutes old; see `systemctl status git-throttle-metrics`."}
      - alert: GitThrottleBudgetUsedUp
        expr: git_throttle_budgets_used_up > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "A client has used up its budget; see `git-throttle status`."}
