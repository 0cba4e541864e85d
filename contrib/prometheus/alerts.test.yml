# Each alert is silent at 20 minutes and fires at 45.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: 'git_throttle_refused_total{instance="a",pool="hosting",reason="timeout"}'
        values: 0x20 1+1x30
    alert_rule_test:
      - {eval_time: 20m, alertname: GitThrottleRefusing, exp_alerts: []}
      - eval_time: 45m
        alertname: GitThrottleRefusing
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pool: hosting}
            exp_annotations: {summary: "Git clients are being refused; see `git-throttle top`."}
  - interval: 1m
    input_series:
      - series: 'git_throttle_longest_wait_seconds{instance="a",pool="hosting"}'
        values: 30x20 90x30
    alert_rule_test:
      - {eval_time: 20m, alertname: GitThrottleLongWaits, exp_alerts: []}
      - eval_time: 45m
        alertname: GitThrottleLongWaits
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pool: hosting}
            exp_annotations: {summary: "Git clients wait for over a minute; see `git-throttle top`."}
  - interval: 1m
    input_series:
      - series: 'git_throttle_unthrottled_total{instance="a"}'
        values: 3x20 4+1x30
    alert_rule_test:
      - {eval_time: 20m, alertname: GitThrottleUnprotected, exp_alerts: []}
      - eval_time: 45m
        alertname: GitThrottleUnprotected
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "Git runs unthrottled; see `git-throttle doctor`."}
  - interval: 1m
    input_series:
      - series: 'git_throttle_paused{instance="a"}'
        values: 0x10 1x40
    alert_rule_test:
      - {eval_time: 20m, alertname: GitThrottlePaused, exp_alerts: []}
      - eval_time: 45m
        alertname: GitThrottlePaused
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "Git has been paused for 15 minutes; `git-throttle resume` ends it."}
  - interval: 1m
    input_series:
      - series: 'git_throttle_config_faults{instance="a"}'
        values: 0x20 1x30
    alert_rule_test:
      - {eval_time: 20m, alertname: GitThrottleConfigFault, exp_alerts: []}
      - eval_time: 45m
        alertname: GitThrottleConfigFault
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The config file has a fault; see `git-throttle config`."}
  - interval: 1m
    input_series:
      - series: 'git_throttle_pool_usable{instance="a"}'
        values: 1x20 0x30
    alert_rule_test:
      - {eval_time: 20m, alertname: GitThrottlePoolUnusable, exp_alerts: []}
      - eval_time: 45m
        alertname: GitThrottlePoolUnusable
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "The pool cannot be used; see `git-throttle doctor`."}
  - interval: 1m
    input_series:
      - series: 'git_throttle_blocks{instance="a"}'
        values: 1x1500
    alert_rule_test:
      - {eval_time: 1h, alertname: GitThrottleBlocking, exp_alerts: []}
      - eval_time: 25h
        alertname: GitThrottleBlocking
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "Something has been blocked for a day; see `git-throttle status`."}
  - interval: 1m
    input_series:
      - series: 'git_throttle_protected{instance="a",server="ssh"}'
        values: 1x20 0x30
      - series: 'git_throttle_mode_info{instance="a",mode="enforce"}'
        values: 1x50
    alert_rule_test:
      - {eval_time: 20m, alertname: GitThrottleNotProtected, exp_alerts: []}
      - eval_time: 45m
        alertname: GitThrottleNotProtected
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, server: ssh}
            exp_annotations: {summary: "A git server is not protected; see `git-throttle doctor`."}
  - interval: 1m
    input_series:
      - series: 'git_throttle_ways_round{instance="a"}'
        values: 0x20 1x30
    alert_rule_test:
      - {eval_time: 20m, alertname: GitThrottleWayRound, exp_alerts: []}
      - eval_time: 45m
        alertname: GitThrottleWayRound
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "Some requests go round git-throttle; see `git-throttle doctor`."}
  - interval: 1m
    input_series:
      - series: 'git_throttle_mode_info{instance="a",mode="off"}'
        values: 1x50
    alert_rule_test:
      - {eval_time: 20m, alertname: GitThrottleOff, exp_alerts: []}
      - eval_time: 45m
        alertname: GitThrottleOff
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, mode: "off"}
            exp_annotations: {summary: "The mode has been off for half an hour; `git-throttle mode enforce` switches it on."}
  - interval: 1m
    input_series:
      - series: 'git_throttle_timestamp_seconds{instance="a"}'
        values: 0+60x20 1200x30
    alert_rule_test:
      - {eval_time: 20m, alertname: GitThrottleMetricsStale, exp_alerts: []}
      - eval_time: 45m
        alertname: GitThrottleMetricsStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The metrics are over ten minutes old; see `systemctl status git-throttle-metrics`."}
  - interval: 1m
    input_series:
      - series: 'git_throttle_budgets_used_up{instance="a",class="ci"}'
        values: 0x20 1x30
    alert_rule_test:
      - {eval_time: 20m, alertname: GitThrottleBudgetUsedUp, exp_alerts: []}
      - eval_time: 45m
        alertname: GitThrottleBudgetUsedUp
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, class: ci}
            exp_annotations: {summary: "A client has used up its budget; see `git-throttle status`."}
