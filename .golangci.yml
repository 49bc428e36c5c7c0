version: "2"

run:
  tests: true

linters:
  default: standard
  enable:
    - bodyclose
    - depguard
    - durationcheck
    - errorlint
    - misspell
    - nilnesserr
    - unconvert
    - wastedassign
  settings:
    # Imports run one way. The layers are listed from the top, as in docs/architecture.md.
    # Each rule lets only the layers above import its packages.
    depguard:
      rules:
        layer-1:
          files:
            - ${config-path}/internal/**
          deny:
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/cli
        layer-2:
          files:
            - ${config-path}/internal/**
            - "!**/internal/cli/*"
          deny:
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/admin
        layer-3:
          files:
            - ${config-path}/internal/**
            - "!**/internal/{cli,admin}/*"
          deny:
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/approval
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/binding
        layer-4:
          files:
            - ${config-path}/internal/**
            - "!**/internal/{cli,admin,approval,binding}/*"
          deny:
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/session
        layer-5:
          files:
            - ${config-path}/internal/**
            - "!**/internal/{cli,admin,approval,binding,session}/*"
          deny:
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/upstream
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/access
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/relay
        layer-6:
          files:
            - ${config-path}/internal/**
            - "!**/internal/{cli,admin,approval,binding,session,upstream,access,relay}/*"
          deny:
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/person
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/granttype
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/transport
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/setting
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/telemetry
        layer-7:
          files:
            - ${config-path}/internal/**
            - "!**/internal/{cli,admin,approval,binding,session,upstream,access,relay,person,granttype,transport,setting,telemetry}/*"
          deny:
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/problem
        layer-8:
          files:
            - ${config-path}/internal/**
            - "!**/internal/{cli,admin,approval,binding,session,upstream,access,relay,person,granttype,transport,setting,telemetry,problem}/*"
          deny:
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/record
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/authserver
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/listing
        layer-9:
          files:
            - ${config-path}/internal/**
            - "!**/internal/{cli,admin,approval,binding,session,upstream,access,relay,person,granttype,transport,setting,telemetry,problem,record,authserver,listing}/*"
            - "!**/internal/testbed/plugins/*"
          deny:
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/oauth
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/mcpwire
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/seal
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/pages
            - pkg: github.com/caddymcpoauth/caddy-mcp-oauth/internal/task
        caddy:
          files:
            - ${config-path}/internal/**
            - "!**/internal/{cli,admin,access,transport,setting}/*"
            - "!**/internal/testbed/plugins/*"
          deny:
            - pkg: github.com/caddyserver/caddy
        storage:
          files:
            - ${config-path}/internal/**
            - "!**/internal/testbed/plugins/*"
          deny:
            - pkg: github.com/caddyserver/certmagic
              desc: only the root package touches Caddy's storage; use record.Store
  exclusions:
    presets:
      - std-error-handling

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
