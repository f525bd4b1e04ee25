/* The connection manager's blocking calls, with threads and with other processes. */
#include "cm.h"
#include <sys/resource.h>

static struct rdma_cm_id *endpoint(__be16 port, int flags) {
    struct rdma_addrinfo *found, hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
    struct rdma_cm_id *id;
    char service[8];
    snprintf(service, sizeof service, "%d", ntohs(port));
    OK(rdma_getaddrinfo("127.0.0.1", service, &hints, &found));
    OK(rdma_create_ep(&id, found, NULL, &(struct ibv_qp_init_attr){.cap = {4, 4, 1, 1, 16}}));
    rdma_freeaddrinfo(found);
    return id;
}

static void synchronous_endpoints_reject_and_accept(void) {
    listener = endpoint(0, RAI_PASSIVE);
    OK(rdma_listen(listener, 1));
    __be16 port = rdma_get_src_port(listener);
    pid_t child = fork_child();
    if (!child) {
        client = endpoint(port, 0);
        GIVES_MINUS_ONE(rdma_connect(client, NULL), ECONNREFUSED);
        OK(strcmp(client->event->param.conn.private_data, "later"));
        rdma_destroy_ep(client), client = endpoint(port, 0);
        OK(rdma_connect(client, &(struct rdma_conn_param){.private_data = "again", .private_data_len = 6}));
        EQUAL(client->event->event, RDMA_CM_EVENT_ESTABLISHED);
        say_hello(client), exit(rdma_disconnect(client));
    }
    OK(rdma_get_request(listener, &server) || rdma_reject(server, "later", 6));
    rdma_destroy_ep(server);
    OK(rdma_get_request(listener, &server) || strcmp(server->event->param.conn.private_data, "again"));
    await_message(server);
    OK(rdma_accept(server, NULL));
    rdma_destroy_ep(listener);
    OK(received(server) || rdma_disconnect(server));
    OK(status_of(child));
    rdma_destroy_ep(server);
}

static int get_event(void *channel) { return rdma_get_cm_event(channel, &(struct rdma_cm_event *){0}); }
static int get_request(void *id) { return rdma_get_request(id, &server); }
static int destroy_id(void *id) { return rdma_destroy_id(id); }

static void waiting_threads_can_be_cancelled(void) {
    __be16 port = listen_at("127.0.0.1", RDMA_PS_TCP);
    struct rdma_cm_id *synchronous = endpoint(0, RAI_PASSIVE);
    OK(rdma_listen(synchronous, 1));
    cancel(block_in(get_event, passive)->thread), cancel(block_in(get_request, synchronous)->thread);
    connect_to("127.0.0.1", port), carries(client, server);
}

static void *connect_while_cancelled(void *unused) {
    OK(pthread_cancel(pthread_self()));
    dial("127.0.0.1", listen_at("127.0.0.1", RDMA_PS_TCP), NULL);
    pthread_testcancel();
    return unused;
}

static void a_cancellation_during_setup_ends_only_its_thread(void) {
    pthread_t thread;
    OK(pthread_create(&thread, NULL, connect_while_cancelled, NULL));
    cancel(thread);
    passive = active = NULL;
    connect_pair(), carries(client, server);
}

static void a_destroy_waits_for_the_acknowledgement(void) {
    client = new_id(&active, RDMA_PS_TCP);
    OK(rdma_resolve_addr(client, NULL, address("127.0.0.1", htons(1)), 2000));
    struct rdma_cm_event *event = EVENT(active, ADDR_RESOLVED);
    struct blocked *destroyer = block_in(destroy_id, client);
    OK(rdma_ack_cm_event(event) || result_of(destroyer));
}

/* The request's own channel needs a descriptor. */
static void a_request_that_finds_no_descriptor_leaves_the_listener_destroyable(void) {
    listener = endpoint(0, RAI_PASSIVE);
    OK(rdma_listen(listener, 1));
    dial("127.0.0.1", rdma_get_src_port(listener), NULL);
    CHECK(is_readable(listener->channel->fd, -1));
    struct rlimit usual;
    OK(getrlimit(RLIMIT_NOFILE, &usual) || setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, usual.rlim_max}));
    EQUAL(get_request(listener), -1);
    OK(setrlimit(RLIMIT_NOFILE, &usual) || rdma_destroy_id(listener));
    EXPECT(active, REJECTED);
}

static void a_killed_peer_is_a_disconnection(void) {
    __be16 port = listen_at("127.0.0.1", RDMA_PS_TCP);
    pid_t child = fork_child();
    if (!child) {
        dial("127.0.0.1", port, NULL);
        EXPECT(active, ESTABLISHED);
        for (;;) pause();
    }
    accept_request();
    EXPECT(passive, ESTABLISHED);
    OK(kill(child, SIGKILL));
    EXPECT(passive, DISCONNECTED);
    CHECK(WIFSIGNALED(status_of(child)));
}

static void a_child_starts_anew_and_leaves_the_parents_connection_alone(void) {
    connect_pair();
    pid_t child = fork_child();
    if (!child) {
        EQUAL(rdma_disconnect(client), -1);
        rdma_destroy_ep(server), rdma_destroy_id(listener), rdma_destroy_event_channel(passive);
        passive = active = NULL;
        connect_pair(), carries(client, server), exit(0);
    }
    OK(status_of(child));
    carries(client, server);
    CHECK(!is_readable(active->fd, 0) && !is_readable(passive->fd, 0));
    connect_to("127.0.0.1", rdma_get_src_port(listener));
}

/* The child has copies of all descriptors, and never calls the library. */
static void an_idle_child_keeps_no_connection_or_port_alive(void) {
    connect_pair();
    __be16 port = rdma_get_src_port(listener);
    int started[2];
    OK(pipe(started));
    if (!fork_child())
        for (CHECK(write(started[1], "", 1) == 1);;) pause();
    CHECK(is_readable(started[0], -1));
    OK(rdma_disconnect(client));
    EXPECT(passive, DISCONNECTED);
    rdma_destroy_ep(client), rdma_destroy_ep(server);
    OK(rdma_destroy_id(listener));
    OK(rdma_bind_addr(new_id(&passive, RDMA_PS_TCP), address("127.0.0.1", port)));
}

static int descriptors(void) {
    DIR *folder = MADE(opendir("/proc/self/fd"));
    int count = 0;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

/* The client leaves at once, and the server must still see the connection made and then ended. */
static void brief_connections_leak_no_descriptors(void) {
    __be16 port = listen_at("127.0.0.1", RDMA_PS_TCP);
    int before = 0;
    for (int round = 0; round < 100; round++) {
        dial("127.0.0.1", port, NULL), accept_request();
        EXPECT(active, ESTABLISHED);
        OK(rdma_disconnect(client));
        rdma_destroy_ep(client), rdma_destroy_event_channel(active), active = NULL;
        EXPECT(passive, ESTABLISHED);
        EXPECT(passive, DISCONNECTED);
        rdma_destroy_ep(server);
        if (round == 4) before = descriptors();
    }
    /* The library's threads may have yet to close the last few. */
    CHECK(descriptors() <= before + 8);
}

MAIN(CASE(synchronous_endpoints_reject_and_accept),
     CASE(waiting_threads_can_be_cancelled),
     CASE(a_cancellation_during_setup_ends_only_its_thread),
     CASE(a_destroy_waits_for_the_acknowledgement),
     CASE(a_request_that_finds_no_descriptor_leaves_the_listener_destroyable),
     CASE(a_killed_peer_is_a_disconnection),
     CASE(a_child_starts_anew_and_leaves_the_parents_connection_alone),
     CASE(an_idle_child_keeps_no_connection_or_port_alive),
     CASE(brief_connections_leak_no_descriptors))
