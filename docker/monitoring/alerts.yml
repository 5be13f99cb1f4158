# Virtual time passes thousands of times slower than the wall's, so a rate per second would measure the host.
# Every rule here is on a state, a ratio of two counters, or a figure in virtual time.
groups:
  - name: fabriclab-latency
    rules:
      # Set your own target here, in virtual seconds.
      - record: fabriclab:collective_target:seconds
        expr: vector(0.000512)
      - record: fabriclab:collective_p99:seconds
        expr: histogram_quantile(0.99, rate(fabriclab_collective_latency_seconds_bucket[30s]))
      - alert: CollectivesOverTarget
        expr: fabriclab:collective_p99:seconds > scalar(fabriclab:collective_target:seconds)
        for: 10s
        annotations:
          summary: "The p99 of {{ $labels.collective }} is {{ $value | humanizeDuration }} of virtual time"
      - alert: CollectiveTailLong
        expr: >-
          fabriclab:collective_p99:seconds
          > 8 * histogram_quantile(0.5, rate(fabriclab_collective_latency_seconds_bucket[30s]))
        for: 10s
        annotations:
          summary: "The p99 of {{ $labels.collective }} is over 8 times its median"
      - alert: RoundTripsSlow
        expr: >-
          rate(fabriclab_round_trip_seconds_total[30s]) / rate(fabriclab_round_trips_total[30s])
          > ignoring (class) group_left 4 * fabriclab_idle_round_trip_seconds
        for: 10s
        annotations:
          summary: "Round trips in class {{ $labels.class }} take over 4 times as long as on an idle fabric"

  - name: fabriclab-failures
    rules:
      - alert: DeviceDead
        expr: fabriclab_device_up < 1
        for: 5s
        annotations:
          summary: "{{ $labels.device }} is dead"
      - alert: LinkDown
        expr: fabriclab_link_up < 1
        for: 5s
        annotations:
          summary: "{{ $labels.link }} has no light"
      - alert: LinkFlapping
        # Not increase(), which extrapolates two outages to more than two.
        expr: fabriclab_link_outages_total - min_over_time(fabriclab_link_outages_total[1m]) > 2
        annotations:
          summary: "{{ $labels.link }} keeps losing its light"
      - alert: LinkLossy
        expr: >-
          (rate(fabriclab_link_lost_frames_total[30s]) + rate(fabriclab_link_damaged_frames_total[30s]))
          / rate(fabriclab_link_sent_bytes_total[30s])
          * ignoring (link, sender, firmware) group_left fabriclab_frame_bytes > 0.001
        for: 5s
        annotations:
          summary: "{{ $labels.link }} loses or damages over 0.1% of what {{ $labels.sender }} sends"
      - alert: OpticDying
        expr: fabriclab_link_pre_fec_ber >= 5e-5
        for: 5s
        annotations:
          summary: 'The pre-FEC BER from {{ $labels.sender }} on {{ $labels.link }} is {{ $value | printf "%.1e" }}'
          runbook: >-
            Confirm it with fabriclab diagnose. Drain the link, clean or replace its optics, and put it back.
            The running job, or else the next, shows whether the BER has fallen.
      - alert: LinkSlow
        expr: fabriclab_link_speed_bytes_per_second < fabriclab_link_planned_bytes_per_second
        for: 5s
        annotations:
          summary: "{{ $labels.link }} runs below its planned rate"
      - alert: QueueOverflows
        expr: >-
          (rate(fabriclab_link_dropped_frames_total[30s]) + rate(fabriclab_link_trimmed_frames_total[30s]))
          / rate(fabriclab_link_sent_bytes_total[30s])
          * ignoring (link, sender, firmware) group_left fabriclab_frame_bytes > 0.01
        for: 10s
        annotations:
          summary: "{{ $labels.sender }} drops or trims over 1% of the frames for {{ $labels.link }}"
      - alert: PauseStorm
        expr: >-
          rate(fabriclab_link_held_seconds_total[30s])
          / ignoring (link, sender, firmware, network) group_left rate(fabriclab_virtual_seconds_total[30s]) > 0.5
        for: 10s
        annotations:
          summary: "Flow control holds {{ $labels.sender }} back on {{ $labels.link }} for over half of the time"
      - alert: ManyRetransmits
        expr: rate(fabriclab_retransmitted_frames_total[30s]) / (rate(fabriclab_sent_frames_total[30s]) > 0) > 0.01
        for: 10s
        annotations:
          summary: "{{ $labels.device }} sends over 1% of its frames again"
      - alert: OffloadFails
        expr: sum without (device, firmware) (increase(fabriclab_offload_failures_total[1m])) > 0
        annotations:
          summary: "Hosts are finishing collectives that the switches began"
      - alert: MixedFirmware
        expr: >-
          count without (firmware) (count without (device) (fabriclab_device_up{device=~"(up)?nic.*", firmware!=""})) > 1
        annotations:
          summary: "The NICs run {{ $value }} versions of firmware"
      - alert: JobFailed
        expr: increase(fabriclab_jobs_total{state="failed"}[1m]) > 0
        annotations:
          summary: "A job has failed; fabriclab diagnose says why"
      - alert: ClockStands
        expr: fabriclab_silent_workers > 0
        for: 15s
        annotations:
          summary: "A worker does not answer; fabriclab status names it"
