agent: {name: agent, workspace: /workspace}
service: {hosts: [server, worker]} # for Prometheus, inside the network
